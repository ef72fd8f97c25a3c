"""`clinfer run`, for one set of inputs."""
