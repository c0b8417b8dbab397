name: tanh
normalize: true
