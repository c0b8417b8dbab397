# @package _global_
model:
  name: mlp
  depth: 3
  checkpoint: null

width: 1600
