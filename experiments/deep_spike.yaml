# A Gaussian mixture's spike and its overlap with the labels, through depth (Wang, Wu and Fan, 2024)
defaults:
  - override /study: kernels
  - override /model: mlp
  - override /activation: tanh
  - override /data: gaussian_mixture

study:
  ranks: 1
model:
  depth: 3
kernels: [ck]
theory: cheap
n: 600
dim: 600
width: 1200
trials: 10
panels:
  data:
    separation: [0.0, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0]
figure:
  name: deep_spike
  trends:
    - {quantity: eigenvalue, x: data.separation, x_label: separation, log_x: false, log_y: false}
    - {quantity: label_share, x: data.separation, x_label: separation, log_x: false, log_y: false}
