"""Searches for faster kernel choices."""
