"""A Mosaic GPU kernel for NVIDIA GPUs, in which tiles never reach device memory."""
