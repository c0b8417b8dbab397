# Benigni and Péché, Figure 2: the activation moves the outliers
defaults:
  - override /study: outliers
  - override /activation: cos
  - override /data: gaussian_rademacher

n: 20000 # φ = 0.1
dim: 2000
width: 2000 # ψ = 1
trials: 5
panels:
  activation:
    frequency: [2.0, 1.5, 0.8]
figure:
  name: bp_fig2
  titles: [cos(2z), cos(1.5z), cos(0.8z)]
