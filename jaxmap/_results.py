"""What a fit returns, and how it reports failure."""

import enum
import textwrap
import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.typing import ArrayLike

from jaxmap._arrays import as_array, broadcast_batches, is_concrete

_WIDTH = 88  # fits a notebook cell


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
        "Rounding hides the answer in this precision. Try float64 (`jax_enable_x64`), a tighter "
        "prior, removing columns that nearly repeat others, or a looser `tol` if you set one."
    ),
    Status.INVALID_INPUT: (
        "Look for NaN or inf in `X` or `y` (give such rows `sample_weight` 0) or in `loc`, a "
        "negative weight or scale, `noise_scale <= 0`, or a `cov` or `precision` that is not "
        "symmetric positive semidefinite."
    ),
}


class ConvergenceWarning(UserWarning):
    """Some datasets of a batch did not converge."""


class FitError(RuntimeError):
    """Raised by `Fit.raise_for_status` when some datasets did not converge."""


def gather_status(status: Array) -> np.ndarray:
    """The statuses on the host. If they span several hosts, all of those must ask together."""
    if isinstance(status, Array) and not status.is_fully_addressable:
        return multihost_utils.process_allgather(status, tiled=True)
    return np.asarray(status)


def describe_failures(status: np.ndarray) -> str:
    """Count each kind of failure and give its remedy."""
    lines = [f"{np.count_nonzero(status)} of {status.size} datasets did not converge."]
    for kind in map(Status, np.unique(status[status != Status.CONVERGED])):
        where = np.argwhere(status == kind)
        first = f" (the first at index {where[0].tolist()})" if status.ndim else ""
        lines.append(f"{len(where)} {kind.name}{first}: {kind.message}")
    return "\n".join(lines)


def warn_of_failures(status: Array, stacklevel: int = 1) -> None:
    """Outside `jit`, give one warning for all the failures of a batch."""
    if is_concrete(status) and (codes := gather_status(status)).any():
        warnings.warn(describe_failures(codes), ConvergenceWarning, stacklevel=stacklevel + 2)


class Result:
    """How every result of a batch reports on itself."""

    status: Array

    def _estimates(self) -> tuple[str, Array]:
        """The name and the value of the `(..., p)` coefficients."""
        raise NotImplementedError

    def _details(self) -> list[str]:
        """Any more lines for `summary`."""
        return []

    @property
    def converged(self) -> Array:
        """`(...)`, whether each status is `CONVERGED`."""
        return self.status == Status.CONVERGED.value

    def raise_for_status(self) -> None:
        """Raise `FitError` unless every dataset converged. For use outside `jit`."""
        status = gather_status(self.status)
        if status.any():
            raise FitError(describe_failures(status))

    def summary(self) -> str:
        """A few lines on the shapes, the sparsity and the statuses. For use outside `jit`."""
        name, coef = self._estimates()
        status = gather_status(self.status)
        lines = [
            f"{type(self).__name__} of batch shape {status.shape}, "
            f"with {coef.shape[-1]} {coef.dtype} coefficients each."
        ]
        kept = gather_status((coef != 0).sum(-1))[status != Status.INVALID_INPUT]
        if kept.size:
            extremes = f"{kept.min()} to {kept.max()}"
            lines.append(f"Nonzero entries of {name}: {extremes}, {kept.mean():.1f} on average.")
        outcome = describe_failures(status) if status.any() else f"All {status.size} converged."
        lines += [*self._details(), *outcome.splitlines()]
        return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in lines)

    def __repr__(self) -> str:
        name, coef = self._estimates()
        if not (isinstance(coef, Array | np.ndarray) and is_concrete((coef, self.status))):
            return f"{type(self).__name__}({name}={coef!r}, status={self.status!r})"
        parts = [f"{name}={coef.dtype}{list(coef.shape)}"]
        # Printing on one host must not wait for the others.
        if getattr(coef, "is_fully_addressable", True):
            status = np.asarray(self.status)
            parts += [f"{n} {s.name}" for s in Status if (n := np.count_nonzero(status == s))]
            if zeros := round(100 * np.count_nonzero(np.asarray(coef) == 0) / max(coef.size, 1)):
                parts.append(f"{zeros}% zeros")
        return f"{type(self).__name__}({', '.join(parts)})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Result):
    """The MAP estimates of a batch of datasets.

    Attributes:
        coef: `(..., p)`; NaN where the input was invalid.
        intercept: `(...)`; 0 unless `fit_intercept` was set.
        status: `(...)`, each dataset's `Status` as int32.
        num_steps: `(...)`, the solver steps that each dataset took.
        optimality: `(...)`, the largest violation of the optimality conditions, free of units.
    """

    coef: Array
    intercept: Array
    status: Array
    num_steps: Array
    optimality: Array

    def _estimates(self) -> tuple[str, Array]:
        return "coef", self.coef

    def predict(self, X_new: ArrayLike) -> Array:
        """Predict `(..., m)` from `X_new` of shape `(..., m, p)`; batch axes broadcast."""
        X = jnp.asarray(as_array("X_new", X_new), self.coef.dtype)
        p = self.coef.shape[-1]
        if X.ndim < 2 or X.shape[-1] != p:
            raise ValueError(
                f"X_new must have shape (..., m, {p}), but has shape {X.shape}. "
                "For a single row, pass X_new[None]."
            )
        batch = broadcast_batches({"the fit": self.coef.shape[:-1], "X_new": X.shape[:-2]})
        # The NaN of an invalid dataset must not reach the gradient of a shared X_new.
        invalid = (self.status == Status.INVALID_INPUT.value)[..., None]
        coef = jnp.where(invalid, 0, self.coef)
        X = jax.lax.broadcast_to_rank(X, len(batch) + 2)
        coef = jax.lax.broadcast_to_rank(coef, len(batch) + 1)
        product = jnp.einsum("...mp,...p->...m", X, coef, precision=lax.Precision.HIGHEST)
        return product + lax.broadcast_to_rank(self.intercept[..., None], product.ndim)
