# At a fixed richness, the best learning rate is the same at every width (needs scikit-learn)
defaults:
  - override /study: training
  - override /data: digits

data: {classes: [3, 8]}
study: {steps: 20, every: 20, richness: 1.0, ranks: 1}
kernels: [ck]
n: 150
n_test: 200
widths: [100, 400, 1600]
ridges: [0.1]
trials: 3
panels:
  study:
    learning_rate: [0.125, 0.25, 0.5, 1, 1.4, 2, 2.8]
figure:
  name: rate_transfer
  trends:
    - {quantity: loss, x: study.learning_rate, x_label: learning rate η, series: [width], where: {step: 20}}
    - {quantity: test_error, x: study.learning_rate, x_label: learning rate η, series: [width], where: {step: 20}}
