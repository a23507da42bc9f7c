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
  - {kind: categorical, column: month}
  - {kind: categorical, column: weekday}
  - {kind: categorical, column: hour}
  - {kind: numeric, column: departure_minute}
  - {kind: numeric, column: arrival_minute}
  - {kind: numeric, column: distance, log: true}
  - {kind: numeric, column: temp}
  - {kind: numeric, column: dewp}
  - {kind: numeric, column: humid}
  - {kind: numeric, column: wind_speed, clip: [0, 45]}
  - {kind: numeric, column: wind_gust, fill: 0, scale: minmax}
  - {kind: numeric, column: precip, clip: [0, 0.1]}
  - {kind: numeric, column: pressure, missing_flag: true}
  - {kind: numeric, column: visib}
  - {kind: label, column: delayed, task: binary}

train:
  epochs: 10
  hidden: [128, 64]
  dropout: 0.3
  learning_rate_decay: 0.7
