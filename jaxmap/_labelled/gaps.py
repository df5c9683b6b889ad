"""Turn NaN in a row into a weight of 0."""

from typing import Any

import numpy as np


def weigh_gaps(arrays: dict[str, Any], min_rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows' weights, and how many each dataset has. With too few, its input becomes invalid.

    The weights are shared wherever they can be, since datasets then share a factorisation.
    """
    X, y = np.asarray(arrays["X"]), np.asarray(arrays["y"])
    n = y.shape[-1]
    weights = np.asarray(arrays.get("sample_weight", np.ones(n, np.int8)))
    present = (weights != 0) & ~np.isnan(weights)
    if np.isnan(X.min(initial=0)):
        present = present & ~np.isnan(X).any(-1)
    if "offset" in arrays:
        present = present & ~np.isnan(arrays["offset"])

    gaps = np.isnan(y)
    common, missing = gaps.all(tuple(range(y.ndim - 1))), np.count_nonzero(gaps, -1)
    # The sea in a map of land has no say: its NaN makes it invalid under any weights.
    empty = (missing == n) & np.all(min_rows > 0)
    present = present & ~(common if np.all(empty | (missing == common.sum())) else gaps)
    num_rows = np.count_nonzero(present, -1)
    # A product is several times faster than a choice, where the gaps come at random.
    signed = weights.astype(np.result_type(weights, np.int8))
    weights = present * np.nan_to_num(signed, posinf=-1, neginf=-1)
    if (short := num_rows < min_rows).any():
        weights = np.require(np.broadcast_to(weights, (*short.shape, n)), requirements="W")
        weights[short] = -1
    return weights, np.where(empty, 0, num_rows)
