"""The functional ATen graph, and the passes over it."""
