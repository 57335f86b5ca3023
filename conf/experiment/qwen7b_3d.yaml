# @package _global_
# qwen7b at TP 4 x PP 2. Generation has one stage at TP 4, so each step reshards. This recipe has not run on GPUs.
defaults:
  - qwen7b
  - _self_
actor:
  parallel: {tp: 4, pp: 2}
rollout:
  tp: 4
