"""Slow checks against outside models and cases. Each has a make target."""
