# @package _global_
model:
  name: cnn
  depth: 2
  pooling: none
  input_shape: null
  checkpoint: null
  initialisations: 16
  tolerance: null

n: 200
n_test: 200
dim: 64
width: 32
