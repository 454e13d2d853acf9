"""A typed builder of LLVM vector code, and the way from its text to a linked image. Start at `ir_builder.py`.

`ssa.py` has its values and `function.py` its control flow. `codegen.py` and `linker.py` make an image of a module.
"""
