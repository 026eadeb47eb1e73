"""The runs that a node owns, and their I/O."""
