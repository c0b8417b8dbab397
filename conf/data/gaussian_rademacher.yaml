name: gaussian_rademacher
variance: 1.0
gaussian_share: 0.5
preprocess: []
target: auto
signal: 2.0
noise: 1.0
link: tanh
