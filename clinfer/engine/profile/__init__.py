"""What was measured on a device: its calibration, tunings and failed kernels."""
