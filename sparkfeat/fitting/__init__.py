"""From features and data to fitted features, on any engine."""
