"""`clinfer cache warm`."""
