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
  - {<<: *known, keyCols: [carrier, origin], functions: [mean], windows: [3h, 1d, 7d]}
  - {<<: *known, keyCols: [carrier, flight], functions: [mean], windows: [2d, 7d, 30d]}
  - {<<: *known, keyCols: [dest], functions: [mean], windows: [3h, 1d]}
  - {<<: *known, keyCols: [tailnum], inputCols: [delay], functions: [mean, time_since_last], windows: [6h, 1d]}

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
  - {kind: numeric, column: delay_mean_30m_by_origin}
  - {kind: numeric, column: delay_mean_1h_by_origin}
  - {kind: numeric, column: delay_mean_3h_by_origin}
  - {kind: numeric, column: delay_mean_1d_by_origin}
  - {kind: numeric, column: late_mean_30m_by_origin}
  - {kind: numeric, column: late_mean_1h_by_origin}
  - {kind: numeric, column: late_mean_3h_by_origin}
  - {kind: numeric, column: late_mean_1d_by_origin}
  - {kind: numeric, column: late_count_30m_by_origin}
  - {kind: numeric, column: late_count_1h_by_origin}
  - {kind: numeric, column: late_count_3h_by_origin}
  - {kind: numeric, column: late_count_1d_by_origin}
  - {kind: numeric, column: delay_mean_1h_by_carrier}
  - {kind: numeric, column: delay_mean_3h_by_carrier}
  - {kind: numeric, column: delay_mean_1d_by_carrier}
  - {kind: numeric, column: late_mean_1h_by_carrier}
  - {kind: numeric, column: late_mean_3h_by_carrier}
  - {kind: numeric, column: late_mean_1d_by_carrier}
  - {kind: numeric, column: delay_mean_3h_by_carrier_origin}
  - {kind: numeric, column: delay_mean_1d_by_carrier_origin}
  - {kind: numeric, column: delay_mean_7d_by_carrier_origin}
  - {kind: numeric, column: late_mean_3h_by_carrier_origin}
  - {kind: numeric, column: late_mean_1d_by_carrier_origin}
  - {kind: numeric, column: late_mean_7d_by_carrier_origin}
  - {kind: numeric, column: delay_mean_2d_by_carrier_flight}
  - {kind: numeric, column: delay_mean_7d_by_carrier_flight}
  - {kind: numeric, column: delay_mean_30d_by_carrier_flight}
  - {kind: numeric, column: late_mean_2d_by_carrier_flight}
  - {kind: numeric, column: late_mean_7d_by_carrier_flight}
  - {kind: numeric, column: late_mean_30d_by_carrier_flight}
  - {kind: numeric, column: delay_mean_3h_by_dest}
  - {kind: numeric, column: delay_mean_1d_by_dest}
  - {kind: numeric, column: late_mean_3h_by_dest}
  - {kind: numeric, column: late_mean_1d_by_dest}
  - {kind: numeric, column: delay_mean_6h_by_tailnum}
  - {kind: numeric, column: delay_mean_1d_by_tailnum}
  - {kind: numeric, column: delay_time_since_last_6h_by_tailnum}
  - {kind: numeric, column: delay_time_since_last_1d_by_tailnum}
  - {kind: label, column: delayed, task: binary}

# Delays come in bad days, which a network soon learns by heart. So the tables are narrow and the penalties high.
train:
  epochs: 6
  hidden: [256]
  dim: {tailnum: 2, carrier_x_flight: 4}
  dropout: 0.7
  id_dropout: 0.3
  weight_decay: 3
  learning_rate_decay: 0.6
