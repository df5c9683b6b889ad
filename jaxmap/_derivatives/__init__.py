"""Derivatives of a fit, from its optimality conditions and not from the steps that found it.

On a fixed support with fixed signs the conditions are linear equations. Each module gives a
pipeline that has the derivatives of their solution; its values are never used.
"""
