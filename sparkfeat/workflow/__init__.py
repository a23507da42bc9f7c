"""Configuration, job steps and the command line: the only place where the adapters meet."""
