name: relu
normalize: true
