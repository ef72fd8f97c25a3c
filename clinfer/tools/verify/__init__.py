"""Compares results with a reference, and finds the layer that departs."""
