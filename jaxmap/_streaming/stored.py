"""Arrays that stay in a file or a store, and are read a slice at a time."""

import mmap
import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from jaxmap._model.arrays import read_argument, warn_of_lost_data
from jaxmap._model.fields import Argument

# Large enough that the work in Python for each slice does not show, and small enough that the two
# or three slices in flight are no burden to any machine.
SLICE_BYTES = 2**26


def unread(argument: Argument) -> Any:
    """The value itself if it can be sliced as a NumPy array is, or else the array that it makes."""
    value = argument.value
    is_stored = isinstance(getattr(value, "dtype", None), np.dtype) and not hasattr(value, "iloc")
    return value if is_stored and not argument.integers else read_argument(argument)


def loaded_bytes(array: Any) -> int:
    """The size of an array once it is read and cast to float32 or wider."""
    itemsize = np.dtype(getattr(array, "dtype", np.float32)).itemsize
    return int(np.prod(np.shape(array))) * max(itemsize, np.dtype(np.float32).itemsize)


def checked(argument: Argument) -> Any:
    """Read an argument, with the errors and the warning that `fit` has for host data."""
    array = read_argument(argument)
    warn_of_lost_data({argument.name: array})
    return array


def read_slice(name: str, array: Any, axis: int, where: slice) -> Any:
    """A part of a stored array, which must be all that was asked for."""
    wanted = list(np.shape(array))
    wanted[axis] = len(range(wanted[axis])[where])
    part = array[(*[slice(None)] * (axis % len(wanted)), where) if axis else where]
    if np.shape(part) != tuple(wanted):
        raise OSError(
            f"Reading {name} from index {where.start} gave shape {np.shape(part)}, not "
            f"{tuple(wanted)}. Has the store been cut short, or changed?"
        )
    return part


def _shared_mapping(array: Any) -> mmap.mmap | None:
    """The file mapping behind an array, unless its pages hold changes that the file lacks."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return None if array.mode == "c" else array.base
        array = array.base
    return None


def fetch_pages(part: Any) -> None:
    """Wait for the disk now. A CPU computes straight from a memmap, and would wait later."""
    if _shared_mapping(part) is not None and part.flags.c_contiguous:
        part.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)


def release_pages(part: Any) -> None:
    """Drop a memmap's pages from resident memory, up to the end of this part. No data is lost."""
    mapping = _shared_mapping(part)
    if mapping is not None and sys.platform != "win32":
        first = byte_bounds(np.frombuffer(mapping, np.uint8))[0]
        mapping.madvise(mmap.MADV_DONTNEED, 0, byte_bounds(part)[1] - first)
