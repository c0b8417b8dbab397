# The NTK's test error peaks where the parameters match the rows, at width·dim = n
defaults:
  - override /study: ridge
  - override /activation: tanh

kernels: [ntk]
n: 400
n_test: 1000
dim: 10
trials: 20
widths: [10, 20, 30, 36, 40, 45, 55, 80, 160, 320]
ridges: [0.00001, 0.001]
figure:
  name: ntk_peak
  trends:
    - {quantity: test_error}
    - {quantity: effective_dimension, log_y: false}
