# Wang and Zhu, Figure 5: ReLU
defaults:
  - override /study: spectrum
  - override /activation: relu

kernels: [ck]
trials: 1
width: 100000
panels:
  n: [1000, 1000, 800]
  dim: [1000, 800, 1000]
figure:
  name: wz_fig5
