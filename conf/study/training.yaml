# @package _global_
# gradient descent beside the initial NTK's prediction
study:
  name: training
  steps: 100
  every: 10
  learning_rate: null
  optimizer: sgd
  batch_size: null

n: 100
dim: 100
width: 3200
