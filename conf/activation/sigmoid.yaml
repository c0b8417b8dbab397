name: sigmoid
normalize: true
