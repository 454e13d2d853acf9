"""Guards: what compiled code assumed, and the code that checks it on each call."""
