name: linear
normalize: true
