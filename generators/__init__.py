"""Programs that write the tables kept in the repository."""
