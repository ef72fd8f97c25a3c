"""Makes up the inputs that a command was not given."""
