name: elu
normalize: true
alpha: 1.0
