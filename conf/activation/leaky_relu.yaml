name: leaky_relu
normalize: true
negative_slope: 0.01
