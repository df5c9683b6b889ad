"""How work is run: chunks, devices, platforms, lazy control flow, and the NumPy interpreter."""
