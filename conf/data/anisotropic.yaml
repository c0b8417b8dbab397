name: anisotropic
decay: 1.0
preprocess: []
target: auto
signal: 2.0
noise: 1.0
link: tanh
