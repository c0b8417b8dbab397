name: rademacher
variance: 1.0
