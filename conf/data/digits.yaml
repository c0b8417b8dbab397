# @package _global_
data:
  name: digits
  preprocess: [centre, scale]
  classes: null
  task: auto
  target: auto
  signal: 2.0
  noise: 1.0
  link: tanh

dim: null
