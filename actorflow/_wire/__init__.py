"""How bytes cross a socket."""
