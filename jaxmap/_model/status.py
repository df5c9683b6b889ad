"""How each dataset's fit ended, and how failures are reported."""

import enum
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap._model.arrays import gathered, is_concrete
from jaxmap._model.caller import warn_caller

# The status of a dataset that a quick solver hands on to a more careful one.
UNFINISHED = -1


class Status(enum.IntEnum):
    """How one dataset's fit ended. `Fit.status` holds these as int32."""

    CONVERGED = 0
    MAX_STEPS = 1
    ILL_CONDITIONED = 2
    INVALID_INPUT = 3

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The answer meets the accuracy promise, or the `tol` that was given.",
    Status.MAX_STEPS: (
        "The steps ran out, and the answer is the best point so far. Raise `max_steps`, or pass "
        "that point as `init`."
    ),
    Status.ILL_CONDITIONED: (
        "The rows and the prior do not settle the answer to within the accuracy promise. A "
        "tighter prior helps, and so may float64 (`jax_enable_x64`)."
    ),
    Status.INVALID_INPUT: (
        "Some value is not valid, such as NaN in a row whose `sample_weight` is not 0. Outside "
        "`jit`, the warning names it."
    ),
}
# Why the dataset at an index has a status, if that can be found.
Explain = Callable[[Status, list[int]], str | None]


class ConvergenceWarning(UserWarning):
    """Some datasets of a batch did not converge."""


class FitError(RuntimeError):
    """Raised by `Fit.raise_for_status` when some datasets did not converge."""


class Failures:
    """The count, the first index and its cause for each kind of failure, in constant memory."""

    def __init__(self) -> None:
        self.datasets = 0
        self.counts: dict[Status, int] = {}
        self.first: dict[Status, list[int]] = {}
        self.causes: dict[Status, str | None] = {}

    def add(self, status: np.ndarray, explain: Explain, start: int = 0) -> Self:
        """Count a batch that begins at this index of the leading axis."""
        self.datasets += status.size
        for kind in map(Status, np.unique(status[status != Status.CONVERGED.value])):
            where = np.argwhere(status == kind)
            self.counts[kind] = self.counts.get(kind, 0) + len(where)
            if kind not in self.first:
                self.causes[kind] = explain(kind, where[0].tolist())
                where[:1, :1] += start
                self.first[kind] = where[0].tolist()
        return self

    def describe(self) -> str:
        """The counts, each with the cause of its first failure."""
        lines = [f"{sum(self.counts.values())} of {self.datasets} datasets did not converge."]
        for kind, count in sorted(self.counts.items()):
            first = f" (the first at index {self.first[kind]})" if self.first[kind] else ""
            lines.append(f"{count} {kind.name}{first}: {self.causes[kind] or kind.message}")
        return "\n".join(lines)

    def warn(self) -> None:
        """Give one warning for them all, if there are any."""
        if self.counts:
            warn_caller(self.describe(), ConvergenceWarning)


def warn_of_failures(status: Array | np.ndarray, explain: Explain) -> dict[Status, str | None]:
    """Outside `jit`, give one warning for the failures of a batch, and return their causes."""
    if not is_concrete(status) or not (codes := gathered(status)).any():
        return {}
    (failures := Failures().add(codes, explain)).warn()
    return failures.causes


def warn_of_unexpected(status: Any, num_rows: Any, min_rows: Any, explain: Explain) -> None:
    """Warn of failures, except in datasets that have under `min_rows` rows."""
    if is_concrete(status) and (codes := gathered(status)).any():
        warn_of_failures(codes * (gathered(num_rows) >= min_rows), explain)


def worst(status: Array) -> Array:
    """One status for many along the first axis. Only invalid input outranks unfinished work."""
    highest = status.max(0)
    waiting = (status == UNFINISHED).any(0) & (highest != Status.INVALID_INPUT.value)
    return jnp.where(waiting, UNFINISHED, highest)


def status_of(
    trusted: Array, valid: Array | bool = True, otherwise: Array | int = Status.ILL_CONDITIONED
) -> Array:
    """One dataset's status. A solver that hands on what it cannot trust says `UNFINISHED`."""
    status = jnp.where(trusted, Status.CONVERGED.value, jnp.asarray(otherwise, jnp.int32))
    return jnp.where(valid, status, Status.INVALID_INPUT.value)


def is_valid(status: Array) -> Array:
    """Whether each dataset's input was valid."""
    return status != Status.INVALID_INPUT.value


def blanked(values: Array, valid: Array) -> Array:
    """NaN for the datasets that are not valid, whose axes come first."""
    return jnp.where(jnp.expand_dims(valid, range(valid.ndim, values.ndim)), values, jnp.nan)
