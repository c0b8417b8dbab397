# @package _global_
study:
  name: outliers

n: 10000
dim: 1000
width: 1000
kernels: [ck]
