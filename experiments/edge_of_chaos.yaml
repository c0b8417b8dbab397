# The phase diagram of a deep tanh network: real ones turn chaotic on the predicted edge
defaults:
  - override /study: criticality
  - override /activation: tanh

activation:
  normalize: false
study:
  bias_stds: [0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0]
width: 500
trials: 5
figure:
  name: edge_of_chaos
