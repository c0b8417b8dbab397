name: gaussian_rademacher
variance: 1.0
gaussian_share: 0.5
