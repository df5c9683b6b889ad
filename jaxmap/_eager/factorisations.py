"""JAX's factorisations in NumPy, as the rules of `operations`. A bad matrix gets NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

Operation = Callable[..., Any]


def _of_finite(function: Operation) -> Operation:
    """NumPy would raise for a whole batch if LAPACK failed on one matrix."""

    def factorise(matrices: Any) -> list[Any]:
        finite = np.isfinite(matrices).all((-2, -1))
        found = function(np.where(finite[..., None, None], matrices, 0))
        return [np.where(finite.T, x.T, np.nan).T for x in found]

    return factorise


def _eigh(_: Any, lower: bool, sort_eigenvalues: bool) -> Operation:
    return _of_finite(lambda matrices: np.linalg.eigh(matrices, "L" if lower else "U")[::-1])


def _qr(_: Any, full_matrices: bool, pivoting: bool) -> Operation | None:
    qr = _of_finite(
        lambda matrices: np.linalg.qr(matrices, "complete" if full_matrices else "reduced")
    )
    return None if pivoting else qr


def _svd(_: Any, full_matrices: bool, compute_uv: bool) -> Operation | None:
    def svd(matrix: Any) -> tuple:
        left, values, right = scipy.linalg.svd(matrix, full_matrices, lapack_driver="gesvd")
        return values, left, right

    each = np.vectorize(svd, signature="(m,n)->(k),(m,a),(b,n)")
    return _of_finite(each) if compute_uv else None


def _cholesky(matrices: Any) -> Any:
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.stack([_cholesky(part) for part in matrices])


def _triangular_solve(
    _: Any, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Operation:
    flips = transpose_a == left_side

    def solve(matrix: Any, side: Any) -> Any:
        matrix = matrix.mT if flips else matrix
        found, size = np.array(side if left_side else side.mT), matrix.shape[-1]
        for k in range(size) if lower != flips else reversed(range(size)):
            known = slice(k) if lower != flips else slice(k + 1, size)
            found[..., k, :] -= (matrix[..., k, None, known] @ found[..., known, :])[..., 0, :]
            found[..., k, :] /= 1 if unit_diagonal else matrix[..., k, k, None]
        return found if left_side else found.mT

    return solve


FACTORISATIONS: dict[str, Callable[..., Operation | None]] = {
    "cholesky": lambda _: _cholesky,
    "eigh": _eigh,
    "qr": _qr,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
}
