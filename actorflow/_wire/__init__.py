"""How values, code and errors become bytes, and how bytes cross a socket."""
