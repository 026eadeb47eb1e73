"""SQL for each database, which `make sql` generates from `statements/`. Do not edit the other files here."""
