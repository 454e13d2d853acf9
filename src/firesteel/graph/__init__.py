"""The graph stage: from a captured torch-level graph to optimized, functional ATen graphs and their wrapper.

`functionalize/` records ATen calls with no mutation, and `joint.py` has the later steps in order: `autodiff/` adds and
splits off the backward pass, `optimize/` has the passes, and `wrapper/` restores eager's aliasing and autograd history
around the compiled graphs. The other files are the tools that they share.
"""
