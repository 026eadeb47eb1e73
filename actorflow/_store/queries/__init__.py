"""The store's operations, each a function of one transaction."""
