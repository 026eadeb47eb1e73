"""The SQL database that holds everything that must outlive a process. All SQL is in this package.

Each area (runs, nodes, queues and so on) has a file of the same name in three folders:

- `statements/` has its SQL, written once in SQLAlchemy Core. It is not imported at run time.
- `compiled/` is generated from that by `make sql`: each database's SQL, and a typed function of the same name.
- `queries/` has the operations, which call those functions as `sql.NAME(tx, ...)`.

`driver/` runs the operations, with group commit. `schema.py` has the tables. `records.py` and
`replay_records.py` have the plain data.
Modules with many `NamedTuple`s do not postpone their annotations, since each would be compiled at every start.
"""
