"""The passes over ATen graphs. Start at `order.py`, which lists them all. `rewrite.py` has the tools to write one."""
