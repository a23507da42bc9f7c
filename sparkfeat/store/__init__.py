"""`EventStore`: the events that a declaration needs, in SQLite or Redis, for requests that bring only keys and a time.

A database is used as a map from names to bytes (`databases`). One entry describes the whole store (`state`), and a
`client` checks it at every step. `feeds` lays out the events of each key, as `records`. `transactions` and `writing`
add and trim, and `reading` answers requests with the kernels of `sparkfeat.events`.
"""
