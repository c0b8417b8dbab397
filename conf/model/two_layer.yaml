name: two_layer
