# Will a flight leave 15 minutes late or more, from what is known two hours before it is scheduled to?
# `sparkfeat demo-ahead` writes the data, and then runs this.
data:
  train: runs/flights-ahead/data/train
  validation: runs/flights-ahead/data/validation
  test: runs/flights-ahead/data/test

output: runs/flights-ahead
engine: local

events:
  time: scheduled
  delay: 2h
  tables:
    departures: {path: runs/flights-ahead/data/departures, time: scheduled, known_at: departed}
    weather: {path: runs/flights-ahead/data/weather, time: time_hour, known_at: ended}
    planes: {path: runs/flights-ahead/data/planes}
  entries:
    - kind: as_of
      table: weather
      by: origin
      columns: [temp, dewp, humid, wind_dir, wind_speed, wind_gust, precip, pressure, visib]
    - {kind: as_of, table: planes, by: tailnum, columns: [model, seats, year], name: plane}
    - &delay {kind: window, table: departures, by: origin, column: delay, functions: [mean], windows: [30m, 1h, 3h, 1d]}
    - {<<: *delay, by: carrier, windows: [1h, 3h]}
    - {<<: *delay, by: [carrier, origin], windows: [3h, 7d, 30d]}
    - {<<: *delay, by: [carrier, flight], windows: [7d, 30d, 90d]}
    - {<<: *delay, by: dest, windows: [3h]}
    - &late {<<: *delay, column: late, functions: [mean, count], windows: [30m, 1h, 3h, 1d]}
    - {<<: *late, by: carrier, functions: [mean], windows: [1h, 3h, 1d]}
    - {<<: *late, by: [carrier, origin], functions: [mean], windows: [3h, 1d, 7d, 30d]}
    - {<<: *late, by: [carrier, flight], functions: [mean], windows: [7d, 30d, 90d]}
    - {<<: *late, by: dest, functions: [mean], windows: [3h]}
    - &lately {<<: *late, functions: [decayed_mean], windows: [all], half_life: 1h}
    - {<<: *lately, by: [carrier, origin], half_life: 6h}
    - {<<: *lately, by: [carrier, flight], half_life: 10d}
    - {<<: *lately, by: [origin, dest], half_life: 1d}
    # An aircraft that left late, or lately, or for far away, is not back in time.
    - {<<: *delay, by: tailnum, functions: [mean, last, count, time_since_last], windows: [6h, 10h, 1d]}
    - {<<: *delay, by: tailnum, column: distance, functions: [last], windows: [6h, 10h]}
    - {<<: *delay, by: tailnum, column: dest, functions: [last], windows: [10h]}

# Aircraft and flight numbers have no embedding tables: their rolling delays say more, and cannot be learnt by heart.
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
  - {kind: categorical, column: plane_model, min_count: 200}
  - {kind: numeric, column: plane_seats, missing_flag: true}
  - {kind: numeric, column: plane_year}
  - {kind: numeric, column: weather_temp}
  - {kind: numeric, column: weather_dewp}
  - {kind: numeric, column: weather_humid}
  - {kind: bucketized, column: weather_wind_dir, bins: 12}
  - {kind: numeric, column: weather_wind_speed, clip: [0, 45]}
  - {kind: numeric, column: weather_wind_gust, fill: 0, scale: minmax}
  - {kind: numeric, column: weather_precip, clip: [0, 0.1]}
  - {kind: numeric, column: weather_pressure, missing_flag: true}
  - {kind: numeric, column: weather_visib}
  - {kind: numeric, column: delay_by_origin_mean_30m, log: true}
  - {kind: numeric, column: delay_by_origin_mean_1h, log: true}
  - {kind: numeric, column: delay_by_origin_mean_3h, log: true}
  - {kind: numeric, column: delay_by_origin_mean_1d, log: true}
  - {kind: numeric, column: late_by_origin_mean_30m}
  - {kind: numeric, column: late_by_origin_mean_1h}
  - {kind: numeric, column: late_by_origin_mean_3h}
  - {kind: numeric, column: late_by_origin_count_1h}
  - {kind: numeric, column: late_by_origin_count_3h}
  - {kind: numeric, column: late_by_origin_count_1d}
  - {kind: numeric, column: delay_by_carrier_mean_1h, log: true}
  - {kind: numeric, column: delay_by_carrier_mean_3h, log: true}
  - {kind: numeric, column: late_by_carrier_mean_1h}
  - {kind: numeric, column: late_by_carrier_mean_3h}
  - {kind: numeric, column: late_by_carrier_mean_1d}
  - {kind: numeric, column: delay_by_carrier_origin_mean_3h, log: true}
  - {kind: numeric, column: delay_by_carrier_origin_mean_7d, log: true}
  - {kind: numeric, column: delay_by_carrier_origin_mean_30d, log: true}
  - {kind: numeric, column: late_by_carrier_origin_mean_3h}
  - {kind: numeric, column: late_by_carrier_origin_mean_1d}
  - {kind: numeric, column: late_by_carrier_origin_mean_7d}
  - {kind: numeric, column: late_by_carrier_origin_mean_30d}
  - {kind: numeric, column: delay_by_carrier_flight_mean_7d, log: true}
  - {kind: numeric, column: delay_by_carrier_flight_mean_30d, log: true}
  - {kind: numeric, column: delay_by_carrier_flight_mean_90d, log: true}
  - {kind: numeric, column: late_by_carrier_flight_mean_7d}
  - {kind: numeric, column: late_by_carrier_flight_mean_30d}
  - {kind: numeric, column: late_by_carrier_flight_mean_90d}
  - {kind: numeric, column: late_by_origin_decayed_mean_all}
  - {kind: numeric, column: late_by_carrier_origin_decayed_mean_all}
  - {kind: numeric, column: late_by_carrier_flight_decayed_mean_all}
  - {kind: numeric, column: late_by_origin_dest_decayed_mean_all}
  - {kind: categorical, column: dest_by_tailnum_last_10h}
  - {kind: numeric, column: delay_by_dest_mean_3h, log: true}
  - {kind: numeric, column: late_by_dest_mean_3h}
  - {kind: numeric, column: delay_by_tailnum_last_6h, log: true, missing_flag: true}
  - {kind: numeric, column: delay_by_tailnum_last_6h, clip: [-15, 180], name: aircraft_delay}
  - {kind: numeric, column: delay_by_tailnum_last_10h, log: true, missing_flag: true}
  - {kind: numeric, column: delay_by_tailnum_mean_1d, log: true, missing_flag: true}
  - {kind: numeric, column: distance_by_tailnum_last_6h, log: true}
  - {kind: numeric, column: distance_by_tailnum_last_10h, log: true}
  - {kind: numeric, column: delay_by_tailnum_count_10h}
  - {kind: numeric, column: delay_by_tailnum_time_since_last_6h, log: true}
  - {kind: numeric, column: delay_by_tailnum_time_since_last_1d, log: true, name: aircraft_away}
  - {kind: bucketized, column: delay_by_tailnum_time_since_last_1d, bins: 32}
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
  averaging: 0.99
  id_masking: 0
