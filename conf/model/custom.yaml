# @package _global_
model: # any further key is an argument of the target
  _target_: ???
  input_shape: null
  layer: null
  select: null
  checkpoint: null
  initialisations: 16
  tolerance: null

n: 200
n_test: 200
width: 256
