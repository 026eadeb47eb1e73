"""The nodes that share a store: membership, links, names and the manager."""
