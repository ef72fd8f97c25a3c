"""`clinfer devices --check`: tries every kernel variant on a device, and remembers those that fail."""
