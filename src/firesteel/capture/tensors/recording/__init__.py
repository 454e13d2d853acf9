"""Records tensor operations on fake tensors, and builds the FX graph and its guards."""
