"""The host program, which allocates memory, calls ATen and launches kernels."""
