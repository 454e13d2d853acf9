"""What compiled CUDA code needs when it runs."""
