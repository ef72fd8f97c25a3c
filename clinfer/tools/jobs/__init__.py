"""Folder jobs: a result file for every input file, on one device, several, or a cluster."""
