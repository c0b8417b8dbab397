# @package _global_
study:
  name: training
  steps: 200
  every: 20
  learning_rate: null

n: 100
dim: 100
width: 3200
