# The top eigenvalue leaves the bulk as the spike crosses its threshold
defaults:
  - override /study: outliers
  - override /activation: quadratic
  - override /weights: gaussian_rademacher
  - override /data: rademacher

# With θ3 = 1/2 and ψ = 1, the spike α is the Gaussian share. Its threshold is √0.1 = 0.316.
n: 20000
dim: 2000
width: 2000
trials: 3
panels:
  weights:
    gaussian_share: [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
figure:
  name: phase_transition
  trends:
    - {quantity: eigenvalue_1, x: weights.gaussian_share, x_label: spike α, log_x: false, log_y: false}
