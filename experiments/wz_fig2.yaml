# Wang and Zhu, Figure 2: arctan
defaults:
  - override /study: spectrum
  - override /activation: arctan

kernels: [ck]
trials: 1
width: 100000
panels:
  n: [1000, 1000, 1500]
  dim: [1000, 1500, 1000]
figure:
  name: wz_fig2
