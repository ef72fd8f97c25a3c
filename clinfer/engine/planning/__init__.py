"""Cuts a graph into segments, plans each for a range of shapes, and caches the plans."""
