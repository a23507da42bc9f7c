# Which film will a user rate next? `jobs/movielens/run.py FOLDER` writes these tables, and then runs this.
data:
  train: runs/movielens/data/train
  test: runs/movielens/data/test
  new: runs/movielens/data/films

output: runs/movielens

features:
  # The user's tower. The films in a history share their ids and their table with movieId.
  - {kind: categorical, column: userId}
  - {kind: sequence, element: {kind: categorical, column: history, vocabulary: films}, max_length: 50}
  - {kind: sequence, element: {kind: categorical, column: history, vocabulary: films}, max_length: 5, name: recent}
  # The film's tower.
  - {kind: categorical, column: movieId, vocabulary: films}
  - {kind: text, column: title, max_length: 12, min_count: 2}
  - {kind: text, column: genres, max_length: 8, separator: "|"}

train:
  epochs: 8
  batch_size: 1024
  dim: 64
  hidden: [64]  # The last width is that of the vectors
  dropout: 0.2
  id_dropout: 0.1
  learning_rate: 0.005
  learning_rate_decay: 0.85
  weight_decay: 0.1

spark:
  spark.sql.shuffle.partitions: 8
