# @package _global_
# Qwen3-30B-A3B on GSM8K, for 4 nodes of 8 x 80 GB. Planned, not run: of the layouts that `megarlhf plan --gpus 32`
# lists, this is the fastest that leaves 15 GiB for its errors.
defaults:
  - qwen7b
  - _self_
model:
  path: Qwen/Qwen3-30B-A3B
data:
  max_response_length: 2048  # it reasons before it answers
actor:
  parallel: {tp: 1, pp: 8}
  ppo_max_token_len_per_gpu: 4096
  recompute: false
  moe: {replay_routing: true}
rollout:
  ep: 8  # a node holds the experts once
