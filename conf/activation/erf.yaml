name: erf
normalize: true
