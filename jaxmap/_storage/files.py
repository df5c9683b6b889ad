"""Write and read one `.npz` file."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmap._model.arrays import is_concrete, needs_x64
from jaxmap._storage.schema import INPUTS, PUBLIC
from jaxmap._storage.state import describe, restore

_DESCRIPTION = "jaxmap"


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Store any of jaxmap's priors, likelihoods, results and summaries.

    The file is a versioned `.npz` with no pickle inside, which every later jaxmap opens. It
    replaces any file at `path` only once it is whole.

    Args:
        path: The file's name, which is used as it is.
        result: What to store. Its arrays keep their dtypes.
    """
    if type(result) not in {cls for cls, _ in PUBLIC.values()}:
        raise TypeError(
            "save takes one of jaxmap's own priors, results or summaries, but got a "
            f"{type(result).__name__}. The path comes first: save(path, result)."
        )
    description, leaves = describe(result)
    if not is_concrete(leaves):
        raise TypeError("save needs values, so call it outside jit, vmap and grad.")
    arrays = {name: _plain(name, leaf) for name, leaf in leaves.items()}
    target = Path(path).resolve()
    partial = target.with_name(f".jaxmap-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **arrays, **{_DESCRIPTION: json.dumps(description)})  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _plain(name: str, leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    if array.dtype.kind == "V" and jax.numpy.issubdtype(array.dtype, np.floating):
        return array.astype(np.float32)  # bfloat16 and its like, which the format cannot name
    if array.dtype == object:
        array = np.array(array.tolist())  # as pandas holds strings, and mixed numbers
    if array.dtype == object:
        raise TypeError(f"{name} holds Python objects, which only a pickle could store.")
    return array


def load(path: str | os.PathLike[str]) -> Any:
    """Open what `save` stored. Arrays that were JAX's go to the default device.

    Raises:
        ValueError: If the file is damaged, is not jaxmap's, or is from a newer jaxmap; or if it
            holds float64 results and `jax_enable_x64` is off.

    Examples:
        >>> import pathlib, tempfile, jaxmap as jm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jm.save(pathlib.Path(folder, "fit.npz"), jm.fit([[1.0]], [3.0], jm.Laplace()))
        ...     jm.load(pathlib.Path(folder, "fit.npz")).coef.round(3).tolist()
        [2.0]
    """
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                description = json.loads(archive[_DESCRIPTION].item())
                arrays = dict(archive)
            result = restore(description, arrays)
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(
                f"{path} is damaged or cut short, or was not written by jaxmap.save: {error!r}"
            ) from error
    # A summary or a result would be narrowed when it is next used, even if NumPy holds it.
    if description["value"]["record"] not in INPUTS:
        for name, array in arrays.items():
            if not name.startswith("prior."):
                needs_x64(array.dtype)
    return result
