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
# Centring leaves one spike, along the labels.
data:
  preprocess: [centre]
kernels: [ck]
theory: cheap
n: 400
dim: 400
width: 800
trials: 20
panels:
  data:
    separation: [0.0, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0]
figure:
  name: deep_spike
  trends:
    - {quantity: eigenvalue, x: data.separation, x_label: separation, log_x: false, log_y: false}
    - {quantity: label_share, x: data.separation, x_label: separation, log_x: false, log_y: false}
