"""Guards: the assumptions under which a segment was compiled, and the code that checks them.

Start with the IR, in `sources.py` and `kinds.py`. `printers.py` turns it into code, and `guard_map.py` into messages.
The rest runs on each call and never sees the IR: `table.py` and `native_loop.py` check the rows, and `checker.py`
replaces most rows with a `snapshot.py` of memory. docs/internals/guards.md has the design.
"""
