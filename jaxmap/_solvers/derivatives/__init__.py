"""Derivatives of a fit, from its optimality conditions and not from the steps that found it.

On a fixed support with fixed signs the conditions are linear equations. `conditions` writes them
down for JAX to differentiate. They are solved by the kernels, or by one of the two forms here.
"""
