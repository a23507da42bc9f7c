"""From files to sharded, shuffled batches, with no framework."""
