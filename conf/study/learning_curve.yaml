# the test error by the number of training rows, for any model
name: learning_curve
sizes: null # training rows, each below n; by default from n/20 to 4n/5
splits: 10 # random choices of the training rows, in each trial
