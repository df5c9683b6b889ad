"""Write and read one `.npz` file."""

import errno
import io
import json
import math
import os
import shutil
import stat
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from jaxmap._model.arrays import is_concrete
from jaxmap._storage import leaves
from jaxmap._storage.records import PUBLIC, Record, from_record, to_record
from jaxmap._storage.shapes import check
from jaxmap._storage.state import Node, check_version, describe, read

_DESCRIPTION = "jaxmap"


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Store any of jaxmap's priors, likelihoods, results and summaries.

    The file is a versioned `.npz` with no pickle inside, which every later jaxmap opens. It
    replaces a regular file at `path` only once it is whole, and takes over its permissions.

    Args:
        path: The file's name, which is used as it is. A symbolic link is followed.
        result: What to store. Its arrays keep their dtypes and their labels.
    """
    record = to_record(result)
    if not isinstance(record, Record) or record.kind not in PUBLIC:
        raise TypeError(
            "save takes one of jaxmap's own priors, results or summaries, but got a "
            f"{type(result).__name__}. The path comes first: save(path, result)."
        )
    if not is_concrete(result):
        raise TypeError("save needs values, so call it outside jit, vmap and grad.")
    check(record)
    entries: dict[str, Any] = {}
    entries[_DESCRIPTION] = json.dumps(describe(result, partial(leaves.put, entries)))
    try:
        with _replacing(path) as file:
            np.savez(file, **entries)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _regular_file(path: str | os.PathLike[str]) -> os.stat_result:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(found.st_mode) else errno.EINVAL
        raise OSError(code, "Not a regular file, but a folder, pipe or device", os.fspath(path))
    return found


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the path once it is whole, and is never more open than the old one."""
    old, target = None, Path(os.path.realpath(path))
    for name in (path, target):  # either may exist without the other, as "absent/../old" shows
        with suppress(FileNotFoundError):
            old = _regular_file(name)
    new = target.with_name(f".jaxmap-{uuid.uuid4().hex}.partial")
    try:
        mode = 0o666 if old is None else old.st_mode & stat.S_IRWXU
        with open(new, "xb", opener=partial(os.open, mode=mode)) as file:
            if old is not None:
                _copy_permissions(old, target, new)
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(target)
    finally:
        new.unlink(missing_ok=True)


def _copy_permissions(old: os.stat_result, source: Path, new: Path) -> None:
    if (new.stat().st_uid, new.stat().st_gid) != (old.st_uid, old.st_gid):
        with suppress(OSError):  # a member may choose the group, but only root the owner
            os.chown(new, -1, old.st_gid)
            os.chown(new, old.st_uid, -1)
    if new.stat().st_gid == old.st_gid:  # if not, the mode would let another group in
        with suppress(OSError):  # some file systems have no modes
            shutil.copystat(source, new)


def load(path: str | os.PathLike[str]) -> Any:
    """Open what `save` stored. Arrays that were JAX's go to the default device.

    With `jax_enable_x64` off, those in float64 are NumPy's instead, and keep their digits.

    Raises:
        ValueError: If the file is damaged, is not jaxmap's, or is from a newer jaxmap.

    Examples:
        >>> import pathlib, tempfile, jaxmap as jm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jm.save(pathlib.Path(folder, "fit.npz"), jm.fit([[1.0]], [3.0], jm.Laplace()))
        ...     jm.load(pathlib.Path(folder, "fit.npz")).coef.round(3).tolist()
        [2.0]
    """
    size, arrays = _regular_file(path).st_size, []

    def noted(node: Node) -> Node:
        if "array" in node:
            arrays.append(node)
        return node

    with open(path, "rb") as file, _as_damage(path):
        entries = _read_entries(file, size)
        description = json.loads(entries.pop(_DESCRIPTION).item(), object_hook=noted)
        version = int(description["version"])
    check_version(version)
    with _as_damage(path):
        _check_entries(arrays, entries)
        record = read(description, partial(leaves.get, entries))
        check(record)
        return from_record(record)


@contextmanager
def _as_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """Bad bytes make zipfile, NumPy and json raise errors of a dozen types."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is damaged or cut short, or was not written by jaxmap.save: {error!r}"
        ) from error


def _read_entries(file: BinaryIO, size: int) -> dict[str, np.ndarray]:
    """Unlike `np.load`, this parses only bytes whose checksum is right, and believes no size."""
    entries = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(x.compress_type for x in members) or sum(x.compress_size for x in members) > size:
            raise ValueError("Its entries are compressed, or claim more bytes than it has.")
        for member in members:
            if (name := member.filename.removesuffix(".npy")) in entries:
                raise ValueError(f"It has two entries named {name}.")
            stream = io.BytesIO(content := archive.read(member))
            is_short = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
            shape, _, dtype = header(stream)
            if math.prod(shape) * max(dtype.itemsize, 1) != len(content) - stream.tell():
                raise ValueError(f"{name} is not as long as its header says.")
            entries[name] = npy.read_array(io.BytesIO(content), allow_pickle=False)
    return entries


def _check_entries(arrays: list[Node], entries: dict[str, np.ndarray]) -> None:
    if (names := sorted(node["array"] for node in arrays)) != sorted(entries):
        raise ValueError(f"Entries are missing or extra: {sorted(entries.keys() ^ set(names))}.")
    for node in arrays:
        entry = entries[node["array"]]
        # Format 1 declares no shapes, and only the dtypes of JAX's arrays.
        dtype = node.get("dtype", leaves.stored_dtype(np.dtype(node.get("jax", entry.dtype))).str)
        if (entry.dtype.str, entry.shape) != (dtype, tuple(node.get("shape", entry.shape))):
            raise ValueError(f"{node['array']} is not of the dtype and shape that were saved.")
