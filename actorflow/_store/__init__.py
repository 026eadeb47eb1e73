"""The SQL database that holds every fact that must outlive a process. All SQL is in this package."""
