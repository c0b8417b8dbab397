# Real images, far outside the papers' assumptions (needs scikit-learn)
defaults:
  - override /data: digits

data:
  preprocess: [centre, unit_norm]
kernels: [ck]
trials: 20
n: 600
n_test: 1000
width: 19200
widths: [150, 300, 450, 600, 800, 1200, 2400, 4800, 9600, 19200]
ridges: [0.0001, 0.01]
figure:
  name: digits
  trends:
    - {quantity: test_error}
    - {quantity: test_accuracy, log_y: false}
    - {quantity: lambda_min, log_y: false}
