# @package _global_
# the nonlinear Hanson-Wright inequality
study:
  name: quadratic_form
  matrices: [identity, projection, resolvent]
  shift: 1.0

width: 4000 # the neurons sampled in each trial
kernels: [ck]
