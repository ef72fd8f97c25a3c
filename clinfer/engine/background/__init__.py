"""Gives a first answer on generic kernels, and has the final ones compiled meanwhile."""
