"""What a batch holds: the features' outputs, their layout and their padding."""
