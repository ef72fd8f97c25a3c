"""A model on a device: its source, its plans and their cache, and the runs that follow them."""
