"""Solvers in JAX operations for Laplace and elastic net priors."""
