# @package _global_
# the raw spectra of any model
study:
  name: kernels

width: 1600
