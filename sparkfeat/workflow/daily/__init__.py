"""`sparkfeat run`: a whole day in one command, and the chain of days."""
