name: uniform
variance: 1.0
