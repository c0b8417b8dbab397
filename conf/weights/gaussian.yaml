name: gaussian
variance: 1.0
