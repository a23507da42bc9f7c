"""What models have in common in every framework."""
