"""Native vector code through LLVM."""
