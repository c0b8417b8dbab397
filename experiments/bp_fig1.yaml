# Benigni and Péché, Figure 1: the law of the weights moves the outlier
defaults:
  - override /study: outliers
  - override /activation: quadratic
  - override /weights: gaussian_rademacher
  - override /data: rademacher

n: 20000 # φ = 0.1
dim: 2000
width: 2000 # ψ = 1
trials: 5
panels:
  weights:
    gaussian_share: [0.0, 0.75, 1.0]
figure:
  name: bp_fig1
  titles: [W Rademacher, W ¼ Rademacher + ¾ Gaussian, W Gaussian]
