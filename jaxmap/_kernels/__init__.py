"""The native kernels, whose source is in `native/`, and how JAX calls them."""
