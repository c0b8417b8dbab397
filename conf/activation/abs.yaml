name: abs
normalize: true
