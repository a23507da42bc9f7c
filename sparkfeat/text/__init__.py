"""Tables as people save them in CSV and JSON Lines: how a file is laid out, and what its cells mean."""
