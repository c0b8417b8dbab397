name: gelu
normalize: true
