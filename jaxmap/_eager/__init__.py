"""Run a traced function in NumPy, so that a call outside `jit` waits for no compiler.

`program` decides, `interpreter` walks the jaxpr, and `operations` has each primitive in NumPy.
"""
