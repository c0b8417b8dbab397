name: softplus
normalize: true
