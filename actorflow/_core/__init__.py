"""The node, with its objects, tasks, actors, scheduler and workers."""
