# @package _global_
study:
  name: kernels

width: 2000
