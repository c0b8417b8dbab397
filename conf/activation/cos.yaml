name: cos
normalize: true
frequency: 1.0
