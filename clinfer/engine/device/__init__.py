"""What a model keeps on a device: compiled kernels, weights and streams."""
