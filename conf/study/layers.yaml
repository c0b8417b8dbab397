# @package _global_
# any model, layer by layer
study:
  name: layers
  layers: null
  pool: mean
  quantities: all

width: 1600
