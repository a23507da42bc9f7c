# Will a flight leave 15 minutes late or more? `sparkfeat demo` writes the data, and then runs this.
data:
  train: runs/flights/data/train
  validation: runs/flights/data/validation
  test: runs/flights/data/test

output: runs/flights

features:
  - {kind: categorical, column: tailnum, min_count: 5}
  - {kind: categorical, column: carrier}
  - {kind: categorical, column: origin, vocabulary: airport}
  - {kind: categorical, column: dest, vocabulary: airport}
  - {kind: cross, columns: [carrier, flight], buckets: 20000}
  - {kind: cross, columns: [carrier, origin], buckets: 200}
  - {kind: cross, columns: [carrier, month], buckets: 1000}
  - {kind: cross, columns: [origin, dest], buckets: 1000}
  - {kind: timestamp, column: time_hour, parts: [month, week, weekday, hour], timezone: America/New_York}
  - {kind: numeric, column: departure_minute}
  - {kind: numeric, column: arrival_minute}
  - {kind: numeric, column: distance, log: true}
  - {kind: numeric, column: temp}
  - {kind: numeric, column: dewp}
  - {kind: numeric, column: humid}
  - {kind: bucketized, column: wind_dir, bins: 12}
  - {kind: numeric, column: wind_speed, clip: [0, 45]}
  - {kind: numeric, column: wind_gust, fill: 0, scale: minmax}
  - {kind: numeric, column: precip, clip: [0, 0.1]}
  - {kind: numeric, column: pressure, missing_flag: true}
  - {kind: numeric, column: visib}
  - {kind: label, column: delayed, task: binary}

# Delays come in bad days, which a network soon learns by heart. So the tables are narrow and the penalties high.
train:
  epochs: 6
  hidden: [256]
  dim: {tailnum: 2, carrier_x_flight: 4}
  dropout: 0.7
  id_dropout: 0.3
  weight_decay: 3
  learning_rate: 0.002
  learning_rate_decay: 0.6
  patience: 3
  batch_size: 1024
  members: 1
  numeric: null
  sparse: false
  table_decay: 0
  averaging: 0
  id_masking: 0
