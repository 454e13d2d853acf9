"""The executor: native code that runs a table of kernels on a team of threads."""
