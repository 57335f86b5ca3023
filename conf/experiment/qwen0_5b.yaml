# @package _global_
# Qwen2.5-0.5B-Instruct on GSM8K, for one GPU of 24 GB. This recipe has not run on a GPU.
defaults:
  - qwen7b
  - _self_
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_batch_size: 256
actor:
  parallel: {tp: 1}
  ppo_mini_batch_size: 64
  ppo_max_token_len_per_gpu: 4096
  recompute: false
