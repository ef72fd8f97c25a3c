"""CSV files as a model's inputs and outputs, a block of rows at a time."""
