name: quadratic
normalize: true
