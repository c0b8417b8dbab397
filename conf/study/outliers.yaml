# @package _global_
# the eigenvalues that leave the bulk at linear width
study:
  name: outliers

n: 10000
dim: 1000
width: 1000
kernels: [ck]
