"""The manager: a machine's resources, its nodes' processes, and membership."""
