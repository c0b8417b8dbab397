# @package _global_
data: # any further key is an argument of the target
  _target_: ???
  preprocess: [centre, scale]
  classes: null
  task: auto
  target: auto
  signal: 2.0
  noise: 1.0
  link: tanh

n: null
dim: null
