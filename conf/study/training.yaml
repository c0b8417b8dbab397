# @package _global_
# training from lazy to rich, beside the linearised network and the mean-field limit
study:
  name: training
  steps: 100
  every: 10
  learning_rate: null
  richness: null
  loss: squared_error
  optimizer: sgd
  momentum: null
  weight_decay: 0.0
  batch_size: null
  rate_factors: null
  ranks: 5

n: 100
dim: 100
width: 3200
