"""Convolution algorithms. A row of the GEMM is a pixel, a column is a filter, and the sum is over taps and channels."""
