"""`sparkfeat init`: from a table to a commented starter configuration. It needs no Spark."""
