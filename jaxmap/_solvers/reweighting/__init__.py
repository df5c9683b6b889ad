"""Fits under a likelihood, by Newton's method: each step is a fit with Gaussian noise.

`working` poses that fit for one dataset, `newton` repeats it, and `moving_mode` differentiates it.
"""
