"""The loop IR: lowering, fusion and the memory plan."""
