"""The store's operations, each a function of one transaction.

Where a file here calls `sql.NAME`, the statement is the function `NAME` in the same file of `statements/`.
"""
