"""Writes the OpenCL C of one launch."""
