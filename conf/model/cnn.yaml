# @package _global_
model:
  name: cnn
  depth: 2
  input_shape: null
  checkpoint: null
  initialisations: 16

n: 200
n_test: 200
dim: 64
width: 32
