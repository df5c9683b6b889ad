"""Refuse a result that cannot fit in memory."""

import os
import sys
from typing import Any

import jax

from jaxmap._batching.chunks import nominal_size

_ALWAYS_FITS = 2**30  # bytes


def require_memory(result: Any) -> None:
    """Refuse, before any work, a result that is larger than all the memory there is."""
    leaves = jax.tree.leaves(result)
    needed = sum(nominal_size(x.shape) * x.dtype.itemsize for x in leaves)
    if needed < _ALWAYS_FITS:
        return
    statistics = jax.local_devices()[0].memory_stats()
    if statistics:
        available = statistics["bytes_limit"] * jax.device_count()
    elif sys.platform != "win32":
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * jax.process_count()
    else:
        return
    if needed > available:
        shape = max(leaves, key=lambda x: x.size).shape
        raise MemoryError(
            f"The result, of shape {shape}, needs {needed / 2**30:,.1f} GiB, and there are "
            f"{available / 2**30:,.1f} GiB in all. Check that the batch axes line up as you meant, "
            "or fit a part of the batch at a time."
        )
