"""Follows a graph from segment to segment: its values, its control flow, and repeated runs."""
