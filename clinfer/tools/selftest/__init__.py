"""`clinfer devices --check`: tries every kernel form on a device, and remembers those that fail."""
