# One large step leaves a spike in the weights, and better features (Ba et al., 2022)
defaults:
  - override /study: training

data: {target: single_index, link: relu, signal: 1.0, noise: 0.3}
study: {steps: 1, learning_rate: 1.0, ranks: 2}
kernels: [ck]
n: 400
dim: 40
widths: [400]
ridges: [0.1]
trials: 3
panels:
  study:
    richness: [1, 3, 6, 10, 20, 40, 80, 160]
figure:
  name: one_step
  trends:
    - {quantity: eigenvalue, x: study.richness, x_label: size of the step γη, series: [rank], split: kernel, where: {step: 1, kernel: weights}}
    - {quantity: label_share, x: study.richness, x_label: size of the step γη, series: [rank], where: {step: 1}, log_y: false}
    - {quantity: ridge_test_error, x: study.richness, x_label: size of the step γη, series: [step]}
