"""Whole jobs on top of generation, for the commands and for Python alike."""
