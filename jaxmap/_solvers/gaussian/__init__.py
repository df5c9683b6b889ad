"""Solvers in JAX operations for a Gaussian prior."""
