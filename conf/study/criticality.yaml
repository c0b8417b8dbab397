# @package _global_
# the edge of chaos of a deep dense network
study:
  name: criticality
  bias_stds: [0.1, 0.3]
  hidden_layers: 60

n: 16
dim: 100
width: 400
