# @package _global_
# DeepSeek-V3 on GSM8K, for 64 nodes of 8 x 80 GB. Planned, not run: of the layouts that `megarlhf plan --gpus 512`
# lists, this is within 5% of the fastest that leaves 15 GiB for its errors. A checkpoint of actor and critic takes
# 16 TB.
defaults:
  - qwen7b
  - _self_
model:
  path: deepseek-ai/DeepSeek-V3
data:
  max_response_length: 1024
actor:
  parallel: {tp: 4, pp: 16, ep: 2}
  moe: {replay_routing: true}
rollout:
  tp: 8
  ep: 4  # four nodes hold the experts once
