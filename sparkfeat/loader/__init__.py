"""From stored rows to sharded, shuffled batches."""
