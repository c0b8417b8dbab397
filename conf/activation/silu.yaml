name: silu
normalize: true
