# Wang and Zhu, Figure 1: cos, centred by the Hermite kernel
defaults:
  - override /study: spectrum
  - override /activation: cos

study:
  centring: hermite
kernels: [ck]
trials: 1
width: 200000
panels:
  n: [1900, 2000, 2000]
  dim: [2000, 1900, 2000]
figure:
  name: wz_fig1
