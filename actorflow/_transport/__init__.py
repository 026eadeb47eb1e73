"""Messages between processes: frames, the protocol for sharing refs, and TLS."""
