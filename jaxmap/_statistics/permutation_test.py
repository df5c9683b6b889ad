"""The entry point for tests by permutation, with the family-wise error controlled."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._data.problem import Options
from jaxmap._model.arrays import gathered, is_concrete, whole_number
from jaxmap._model.doubles import entry_point
from jaxmap._model.fields import FEATURES, FINITE, STATIC, array, with_values
from jaxmap._model.labels import labelled, labels_of
from jaxmap._model.named_contrasts import contrast_array
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.row_groups import row_groups
from jaxmap._model.shapes import aligned
from jaxmap._model.significance import PermutationTest, on_one_side, side_of
from jaxmap._model.status import Status, blanked, warn_of_failures
from jaxmap._runtime.program import is_top_level, program
from jaxmap._runtime.pytree import pytree
from jaxmap._solvers.call import Call, Goal
from jaxmap._solvers.pieces import PIECE_WORK
from jaxmap._statistics import freedman_lane, rearrangements, tails
from jaxmap._statistics.freedman_lane import TILE, Basis, Residuals
from jaxmap._statistics.rearrangements import Draws

# In a larger design, rows that are all alike are too rare to look for.
_LARGEST_ENUMERATED = 2**20
# Drawing the place of one row costs about this many multiplications.
_SORTING = 2**10


@entry_point
def permutation_test(
    key: Array,
    X: ArrayLike,
    y: ArrayLike,
    contrast: Any,
    *,
    draws: int = 10_000,
    blocks: Any = None,
    fit_intercept: bool = False,
    sample_weight: ArrayLike | None = None,
    alternative: str = "two-sided",
) -> PermutationTest:
    """Test one contrast of least squares in every dataset, and in the batch as a family.

    Each draw permutes the residuals of the model without the contrast (Freedman and Lane), alike
    in all datasets. If the contrast tests a level, as in a one-sample test, it flips their
    signs. A p-value is (1 + the draws at least as large) / (1 + the draws).

    Args:
        key: A JAX random key.
        X: `(..., n, p)`.
        y: `(..., n)`.
        contrast: `(..., p)`, or names as for `Posterior.t_test`.
        draws: How many to make. If no more are distinct, and the design is not traced, each of
            those is made once.
        blocks: `(n,)` labels, or the name of a coordinate of y. Rows move only within their block,
            which then has a level of its own in the model. A block's signs flip together.
        fit_intercept: Whether the model has an intercept beside X.
        sample_weight: `(..., n)`. A row of weight 0 is absent.
        alternative: `"two-sided"`, `"greater"` or `"less"`.

    Examples:
        >>> import jax, jaxmap as jm
        >>> X, y = [[0], [0], [0], [1], [1], [1]], [1.0, 2.0, 3.0, 7.0, 8.0, 9.0]
        >>> test = jm.permutation_test(jax.random.key(0), X, y, [1], fit_intercept=True)
        >>> round(float(test.p_value), 3)
        0.1
    """
    if not isinstance(key, Array | np.ndarray) or jax.random.key_data(key).ndim != 1:
        raise TypeError(f"key must be one random key, such as jax.random.key(0), but is {key!r}.")
    if isinstance(blocks, str):
        if blocks not in getattr(y, "coords", ()):
            raise ValueError(f"blocks is {blocks!r}, but y has no such coordinate.")
        blocks = y.coords[blocks]  # type: ignore[union-attr]
    if np.ndim(blocks) > 1:
        raise ValueError(
            f"All datasets share blocks, so it has shape (n,), not {np.shape(blocks)}."
        )
    model: dict[str, Any] = {"sample_weight": sample_weight, "fit_intercept": fit_intercept}
    model |= {
        "blocks": blocks,
        "side": side_of(alternative),
        "draws": whole_number("draws", draws, 1),
    }
    call = Call.of(Permuting, X, y, Gaussian(scale=np.inf), **model).read().warning_of_lost_data()
    p = (np.shape(call.data.X) or (0,))[-1]
    contrast = contrast_array(contrast, labels_of(call), p, fit_intercept)
    parts = {
        "contrast": contrast[..., :p],
        "on_intercept": contrast[..., p] if contrast.shape[-1] > p else None,
    }
    call = labelled(with_values(call, parts), labels_of(call))
    return _answered(call, key)


@pytree
@dataclass(frozen=True, eq=False)
class Permuting(Goal):
    """A test by permutation."""

    side: int = field(metadata=STATIC)
    draws: int = field(metadata=STATIC)
    blocks: Any = row_groups("blocks")
    contrast: Any = array(FEATURES, default=None, rule=FINITE)
    on_intercept: Any = array(default=None, rule=FINITE)

    def own_cause(self, status: Status) -> str | None:
        if status is not Status.ILL_CONDITIONED:
            return None
        return "The model without the contrast fits y exactly, or the rows cannot test it."


def _answered(call: Call, key: Array) -> PermutationTest:
    basis, own = _prepared(call)
    if is_concrete(basis.stuck) and own.status.size and gathered(basis.stuck).all():
        raise ValueError(
            "blocks allow no permutation, since beside the other columns the contrast's regressor "
            "is constant within each. For an effect between blocks, test their means, or use a "
            "Sandwich with clusters."
        )
    goal, listed = call.goal, _all_draws(call, basis.flips)
    listed = listed if listed and len(listed.orders) else None
    source = listed or (jax.random.key_data(key), goal.blocks)
    count = len(listed.orders) if listed else goal.draws
    tallies = _tallies(call.options, goal.side, count, source, basis, own)
    result = _concluded(call.options, goal.side, count, basis, own, *tallies)
    warn_of_failures(result.status, call.cause)
    return result


def _all_draws(call: Call, flips: Array) -> Draws | None:
    """The distinct draws, if the design has values and they are no more than were asked for."""
    X, weights, goal = call.data.X, call.data.sample_weight, call.goal
    small = all(np.size(x) <= _LARGEST_ENUMERATED for x in (X, weights))
    if not (is_concrete((X, weights, goal)) and small and np.size(X) and np.ndim(X) > 1):
        return None
    n, X = np.shape(X)[-2], np.nan_to_num(gathered(X))
    weights = np.ones((1, n)) if weights is None else gathered(weights).reshape(-1, n)
    present = (weights > 0).any(0)
    blocks = np.zeros(n, int) if goal.blocks is None else gathered(goal.blocks)
    if not is_concrete(flips):  # only y is traced
        with jax.core.eval_context():
            flips = _prepared(with_values(call, {"y": np.zeros(n, call.data.y.dtype)}))[0].flips
    if (is_level := gathered(flips)).all() and present.any():
        units = np.arange(n) if len(set(blocks)) == 1 else blocks
        return rearrangements.all_flips(np.where(present, units, units[present][0]), goal.draws)
    # Rows are of one kind if no dataset tells them apart. Gaps that differ move every row.
    rows = np.c_[np.moveaxis(X, -2, 0).reshape(n, -1), weights.T]
    kinds = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
    kinds = kinds if (weights[:, present] > 0).all() else np.arange(n)
    blocks = np.where(present, blocks, np.int64(blocks.max()) + 1 + np.arange(n))
    return None if is_level.any() else rearrangements.all_orders(kinds, blocks, goal.draws)


@program()
def _prepared(call: Call) -> tuple[Basis, Residuals]:
    call = aligned(call)
    data, goal, contrast = call.data, call.goal, call.goal.contrast
    if goal.on_intercept is not None:
        contrast = jnp.concatenate([contrast, goal.on_intercept[..., None]], -1)
    design = data.X, data.sample_weight, contrast, goal.blocks
    return freedman_lane.prepared(call.options, goal.side, design, data.y)


def _tallies(
    options: Options, side: int, count: int, source: Any, basis: Basis, own: Residuals
) -> tuple[Array, list[Array]]:
    """Tally the draws. Outside `jit` they come in rounds, between which Ctrl-C can stop them."""
    tiles = math.ceil(count / TILE)
    work = (
        tiles * TILE * (own.values.size * basis.columns.shape[-1] + _SORTING * own.values.shape[-1])
    )
    rounds = math.ceil(work / PIECE_WORK) if is_top_level() else 1
    length, reached, largest = TILE * math.ceil(tiles / rounds), None, []
    for first in range(0, count, length):
        reached, found = _tally(options, side, count, length, first, reached, source, basis, own)
        largest.append(jax.block_until_ready(found))
    assert reached is not None
    return reached, largest


@program(static=4)
def _tally(
    options: Options,
    side: int,
    count: int,
    length: int,
    first: int,
    earlier: Array | None,
    source: Any,
    basis: Basis,
    own: Residuals,
) -> tuple[Array, Array]:
    """One round. `source` is a list of all the draws, or else the key's data and the blocks."""

    def draw(source: Any, numbers: Array) -> Draws:
        if isinstance(source, Draws):
            return jax.tree.map(lambda x: x.at[numbers].get(mode="clip"), source)
        return rearrangements.at_random(source[0], numbers, source[1], own.values.shape[-1])

    fixed, numbers = lax.stop_gradient(own), first + jnp.arange(length, dtype=np.int32)
    reached, largest = freedman_lane.tally(
        options, side, count, draw, (source, numbers), basis, fixed
    )
    return reached if earlier is None else earlier + reached, largest


@program(static=3)
def _concluded(
    options: Options,
    side: int,
    count: int,
    basis: Basis,
    own: Residuals,
    reached: Array,
    largest: list[Array],
) -> PermutationTest:
    beyond = count - jnp.searchsorted(jnp.sort(jnp.concatenate(largest)[:count]), own.threshold)
    t, dof = lax.stop_gradient((own.statistic[..., None], basis.dof[..., None]))
    log_p = tails.log_f_tail(options, t * t, jnp.ones_like(dof), dof)
    least = jnp.exp(on_one_side(side, t, log_p) if side else log_p)[..., 0]
    least = jnp.where(basis.is_crowded, least, 0)
    shares = ((1 + x).astype(t.dtype) / (1 + count) for x in (reached, beyond))
    p_values = (jnp.maximum(share, least) for share in shares)
    values = (blanked(x, own.status == Status.CONVERGED.value) for x in (own.statistic, *p_values))
    return PermutationTest(*values, own.status)  # type: ignore[call-arg]
