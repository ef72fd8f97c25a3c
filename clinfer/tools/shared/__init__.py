"""What several commands use to open a model, look inside a run, compare and time."""
