"""Running attempts: on the loop, on threads, in workers or on an executor."""
