# From lazy to rich as γ grows, on ten classes of digits (needs scikit-learn)
defaults:
  - override /study: training
  - override /data: digits

study: {steps: 100, every: 100, learning_rate: 3.0, loss: cross_entropy, ranks: 9}
kernels: [ck]
n: 200
widths: [400]
ridges: [0.1]
trials: 3
panels:
  study:
    richness: [0.01, 0.03, 0.1, 0.3, 1, 3]
figure:
  name: lazy_to_rich
  columns: 2
  trends:
    - {quantity: test_error, x: study.richness, x_label: richness γ, where: {step: 100}, log_y: false}
    - {quantity: ridge_test_error, x: study.richness, x_label: richness γ, where: {step: 100}, log_y: false}
    - {quantity: eigenvalue, x: study.richness, x_label: richness γ, series: [rank], split: kernel, where: {step: 100, kernel: ck, rank: [1, 5, 9]}}
    - {quantity: label_share, x: study.richness, x_label: richness γ, series: [rank], where: {step: 100, rank: [1, 5, 9]}, log_y: false}
