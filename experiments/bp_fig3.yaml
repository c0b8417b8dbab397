# Benigni and Péché, Figure 3: the shape of the layer moves the outliers
defaults:
  - override /study: outliers
  - override /activation: quadratic
  - override /data: gaussian_rademacher

dim: 2100
trials: 5
panels:
  n: [3000, 7000, 30000]
  width: [1400, 1400, 2100]
figure:
  name: bp_fig3
  titles: ["φ = 0.7, ψ = 1.5", "φ = 0.3, ψ = 1.5", "φ = 0.07, ψ = 1"]
