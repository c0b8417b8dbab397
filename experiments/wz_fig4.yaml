# Wang and Zhu, Figure 4: sigmoid, and a linear activation
defaults:
  - override /study: spectrum
  - override /activation: sigmoid

kernels: [ck]
trials: 1
width: 100000
panels:
  activation:
    name: [sigmoid, sigmoid, sigmoid, linear, linear, linear]
  n: [1000, 1000, 1500, 1000, 1000, 1500]
  dim: [1000, 1500, 1000, 1000, 1500, 1000]
figure:
  name: wz_fig4
