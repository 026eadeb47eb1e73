"""The canonical form of a value, from which its fingerprint is taken. Stored runs depend on every byte of it."""
