"""How values, code and errors become bytes, on a link or in the store, and how arguments are compared."""
