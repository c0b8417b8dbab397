# @package _global_
study:
  name: kernels

width: 1600
