"""Times whole runs, their layers and starts."""
