# docs/configuration.md explains every key. Each entry below may change the sizes of those above it.
defaults:
  - _self_
  - study: default
  - activation: relu
  - weights: gaussian
  - model: two_layer
  - data: gaussian
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

n: 400
n_test: 400
dim: 400
width: 12800
widths: null
ridges: [0.001, 0.1]
kernels: [ck, ntk]
trials: 3
seed: 0
scale: 1
test_data: null

device: auto
precision: auto
backend: auto
memory: 1.0e+9
matrix_free: auto
theory: full
figures: auto
style: null
figure_size: null
progress: true

panels: null
figure: null

hydra:
  job:
    name: nnrmt
    chdir: false
  run:
    dir: outputs/${nnrmt_stamp:}
  sweep:
    dir: outputs/${nnrmt_stamp:}
    subdir: ${nnrmt_job:}
