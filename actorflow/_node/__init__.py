"""The node: its calls, its actors, and carrying out the scheduler's decisions."""
