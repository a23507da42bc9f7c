# Will a flight leave 15 minutes late or more, from what is known two hours before it is scheduled to?
# `sparkfeat demo-ahead` writes the data, and then runs this.
data:
  train: runs/flights-ahead/data/train
  validation: runs/flights-ahead/data/validation
  test: runs/flights-ahead/data/test
  events: runs/flights-ahead/data/events

output: runs/flights-ahead

stages:
  - &known
    kind: rolling_aggregator
    timeCol: scheduled
    knownAtCol: departed
    delay: 2h
    inputCols: [delay, late]
    keyCols: [origin]
    functions: [mean, count]
    windows: [30m, 1h, 3h, 1d]
  - {<<: *known, keyCols: [carrier], functions: [mean], windows: [1h, 3h, 1d]}
  - {<<: *known, keyCols: [carrier, origin], functions: [mean], windows: [3h, 1d, 7d, 30d]}
  - {<<: *known, keyCols: [carrier, flight], functions: [mean], windows: [7d, 30d, 90d]}
  - {<<: *known, keyCols: [dest], functions: [mean], windows: [3h]}
  # An aircraft that left late, or lately, or for far away, is not back in time.
  - <<: *known
    keyCols: [tailnum]
    inputCols: [delay, distance]
    functions: [mean, count, time_since_last]
    windows: [6h, 10h, 1d]

# Aircraft and flight numbers have no tables: their rolling delays say more, and cannot be learnt by heart.
features:
  - {kind: categorical, column: carrier}
  - {kind: categorical, column: origin, vocabulary: airport}
  - {kind: categorical, column: dest, vocabulary: airport}
  - {kind: cross, columns: [carrier, origin], buckets: 200}
  - {kind: cross, columns: [origin, dest], buckets: 1000}
  - {kind: timestamp, column: time_hour, parts: [weekday, hour], timezone: America/New_York}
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
  - {kind: numeric, column: delay_mean_30m_by_origin, log: true}
  - {kind: numeric, column: delay_mean_1h_by_origin, log: true}
  - {kind: numeric, column: delay_mean_3h_by_origin, log: true}
  - {kind: numeric, column: delay_mean_1d_by_origin, log: true}
  - {kind: numeric, column: late_mean_30m_by_origin}
  - {kind: numeric, column: late_mean_1h_by_origin}
  - {kind: numeric, column: late_mean_3h_by_origin}
  - {kind: numeric, column: late_count_1h_by_origin}
  - {kind: numeric, column: late_count_3h_by_origin}
  - {kind: numeric, column: late_count_1d_by_origin}
  - {kind: numeric, column: delay_mean_1h_by_carrier, log: true}
  - {kind: numeric, column: delay_mean_3h_by_carrier, log: true}
  - {kind: numeric, column: late_mean_1h_by_carrier}
  - {kind: numeric, column: late_mean_3h_by_carrier}
  - {kind: numeric, column: late_mean_1d_by_carrier}
  - {kind: numeric, column: delay_mean_3h_by_carrier_origin, log: true}
  - {kind: numeric, column: delay_mean_7d_by_carrier_origin, log: true}
  - {kind: numeric, column: delay_mean_30d_by_carrier_origin, log: true}
  - {kind: numeric, column: late_mean_3h_by_carrier_origin}
  - {kind: numeric, column: late_mean_1d_by_carrier_origin}
  - {kind: numeric, column: late_mean_7d_by_carrier_origin}
  - {kind: numeric, column: late_mean_30d_by_carrier_origin}
  - {kind: numeric, column: delay_mean_7d_by_carrier_flight, log: true}
  - {kind: numeric, column: delay_mean_30d_by_carrier_flight, log: true}
  - {kind: numeric, column: delay_mean_90d_by_carrier_flight, log: true}
  - {kind: numeric, column: late_mean_7d_by_carrier_flight}
  - {kind: numeric, column: late_mean_30d_by_carrier_flight}
  - {kind: numeric, column: late_mean_90d_by_carrier_flight}
  - {kind: numeric, column: delay_mean_3h_by_dest, log: true}
  - {kind: numeric, column: late_mean_3h_by_dest}
  - {kind: numeric, column: delay_mean_6h_by_tailnum, log: true, missing_flag: true}
  - {kind: numeric, column: delay_mean_6h_by_tailnum, clip: [-15, 180], name: aircraft_delay}
  - {kind: numeric, column: delay_mean_10h_by_tailnum, log: true, missing_flag: true}
  - {kind: numeric, column: delay_mean_1d_by_tailnum, log: true, missing_flag: true}
  - {kind: numeric, column: distance_mean_6h_by_tailnum, log: true}
  - {kind: numeric, column: distance_mean_10h_by_tailnum, log: true}
  - {kind: numeric, column: delay_count_10h_by_tailnum}
  - {kind: numeric, column: delay_time_since_last_6h_by_tailnum, log: true}
  - {kind: numeric, column: delay_time_since_last_1d_by_tailnum, log: true, name: aircraft_away}
  - {kind: bucketized, column: delay_time_since_last_1d_by_tailnum, bins: 32}
  - {kind: label, column: delayed, task: binary}

train:
  epochs: 6
  hidden: [256, 256]
  dropout: 0.2
  weight_decay: 0.5
  learning_rate: 0.004
  learning_rate_decay: 0.55
  patience: 3
  batch_size: 1024
  members: 1
  numeric: null
  sparse: false
  table_decay: 0
  averaging: 0
  id_masking: 0
