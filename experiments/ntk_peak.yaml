# The NTK's test error peaks where the parameters match the rows, at width·dim = n
defaults:
  - override /study: ridge
  - override /activation: tanh

kernels: [ntk]
n: 900
n_test: 1000
dim: 30
trials: 20
widths: [10, 15, 22, 25, 28, 30, 32, 35, 40, 60, 120]
ridges: [0.00001, 0.001]
figure:
  name: ntk_peak
  trends:
    - {quantity: test_error}
    - {quantity: effective_dimension, log_y: false}
