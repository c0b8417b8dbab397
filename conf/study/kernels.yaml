# @package _global_
# the raw spectra of any model
study:
  name: kernels
  ranks: 20

width: 1600
