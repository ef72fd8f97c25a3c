"""A planner for each kind of layer."""
