data: {train: raw.parquet}
output: run
features:
- {kind: categorical, name: c, column: c, min_count: 1, max_size: null, oov_buckets: 1,
  vocabulary: words}
- {kind: numeric, name: n, column: n, scale: standard, log: false, clip: null, fill: mean,
  missing_flag: false}
- kind: sequence
  name: tags
  element: {kind: categorical, name: tags, column: tags, min_count: 1, max_size: null,
    oov_buckets: 1, vocabulary: words}
  max_length: 2
  truncate: start
  width: null
- {kind: label, name: l, column: l, task: binary}
train:
  epochs: 1
  batch_size: 4
  hidden: [3]
  numeric: piecewise
  dim: 2
  sparse: true
  dropout: 0
  device: cpu
