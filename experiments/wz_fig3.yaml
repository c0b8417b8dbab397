# Wang and Zhu, Figure 3: test error against width
defaults:
  - override /study: ridge
  - override /activation: sigmoid

data:
  signal: 2.0
  noise: 1.0
kernels: [ck]
trials: 50
dim: 500
n_test: 5000
widths: [125, 250, 500, 1000, 2000, 4000, 8000, 16000]
ridges: [1e-3, 1e-6]
panels:
  n: [250, 500, 1000]
figure:
  name: wz_fig3
  trends:
    - {quantity: test_error, series: [n, kernel], split: ridge}
