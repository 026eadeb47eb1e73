"""What we need of the operating system: processes, signals, shared memory and locks."""
