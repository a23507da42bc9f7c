"""Features over time from many tables. Times are whole microseconds.

`entries` and `features` declare them. `plan` checks a declaration against the tables' types, and groups its entries
into passes. An engine sorts each pass's rows and events by key and time, and hands them to the same `kernels`: `local`
does so in memory, and `stream` for a partition of Spark.
"""
