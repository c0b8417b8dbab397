# Double descent of three ReLU layers with biases, on real images (needs scikit-learn)
defaults:
  - override /study: ridge
  - override /model: mlp
  - override /data: digits

model:
  depth: 3
  bias_std: 0.3
data:
  preprocess: [centre, unit_norm]
kernels: [ck]
n: 300
n_test: 600
trials: 20
widths: [40, 75, 150, 225, 300, 400, 600, 1200]
ridges: [0.0001, 0.01]
figure:
  name: deep_descent
  trends:
    - {quantity: test_error}
    - {quantity: test_accuracy, log_y: false}
    - {quantity: effective_dimension, log_y: false}
