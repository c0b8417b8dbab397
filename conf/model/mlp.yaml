# @package _global_
model:
  name: mlp
  depth: 3
  weight_std: 1.0
  bias_std: 0.0
  checkpoint: null

width: 1600
