"""Arrow columns as keys, numbers, times and steps, and the hashing of keys."""
