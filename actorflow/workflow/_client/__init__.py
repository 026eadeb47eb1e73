"""Starting, signalling and reading runs from a process that has no node and none of the workflows' code."""
