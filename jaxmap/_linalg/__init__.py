"""Matrix kernels for one dataset, each safe and fast under `vmap`."""
