# @package _global_
data: # docs/files.md explains the keys of the reader
  name: file
  path: ???
  label_column: null
  label_path: null
  key: null
  label_key: null
  header: null
  index_column: null
  delimiter: null
  decimal: null
  skip_rows: 0
  drop_columns: null
  keep_columns: null
  encoding: utf-8
  format: null
  preprocess: [centre, scale]
  classes: null
  task: auto
  target: auto
  signal: 2.0
  noise: 1.0
  link: tanh

n: null
dim: null
