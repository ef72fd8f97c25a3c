"""`clinfer inspect`."""
