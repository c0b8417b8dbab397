# More data can hurt: a narrow network's learning curve on digits (needs scikit-learn)
defaults:
  - override /study: learning_curve
  - override /data: digits

data:
  preprocess: [centre, unit_norm]
n: 600
width: 150
ridges: [0.0003, 0.03]
trials: 3
figure:
  name: learning_curve
  columns: 2
