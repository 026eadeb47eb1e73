"""The store's statements, in SQLAlchemy Core. Run `make sql` after a change; nothing here is imported at run time.

A statement is a public function whose parameters stand for its values and whose return type says what it gives (see
`_types.py`). The `NamedTuple`s that a file declares are copied into its compiled module. The operations that use a
file's statements are in the same file of `queries/`.
"""
