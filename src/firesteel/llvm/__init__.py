"""A typed builder of LLVM vector code, and the way from its text to a linked image."""
