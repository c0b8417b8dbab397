# ReLU's outlier appears when the centring leaves out a low-rank term
defaults:
  - override /study: spectrum
  - override /activation: relu

study:
  centring: [exact, hermite, hermite_no_mu, linear]
kernels: [ck]
trials: 1
n: 1000
dim: 800
width: 100000
figure:
  name: relu_outlier
  columns: 2
