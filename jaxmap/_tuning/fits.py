"""Fit a batch at each of several factors on the prior's scale, or at the scale as it stands.

The factors become a last batch axis, so the solvers and the derivatives are those of `fit`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxmap._arrays import is_concrete
from jaxmap._batching import map_stages
from jaxmap._problem import UNFINISHED, Options, Problem, Solution
from jaxmap._results import gather_status
from jaxmap._solve import advance, solve, solvers
from jaxmap._solvers import splitting
from jaxmap._tuning import homotopy
from jaxmap._tuning.request import Posed, Settings, absorbing_vmap, pose

Turn = Callable[[Solution | None], Solution]


def times(value: Array, factor: Array) -> Array:
    """`value · factor`, or NaN unless the factor is positive and finite.

    Neither a flat prior nor one dataset's bad value reaches the derivative of the other operand.
    """
    allowed, finite = (factor > 0) & jnp.isfinite(factor), jnp.isfinite(value)
    product = jnp.where(finite, value, 0) * jnp.where(allowed, factor, 1)
    return jnp.where(allowed, jnp.where(finite, product, value), jnp.nan)


def over(value: Array, factor: Array) -> Array:
    """As `times`, but dividing."""
    allowed = (factor > 0) & jnp.isfinite(factor)
    return times(value, jnp.where(allowed, 1 / jnp.where(allowed, factor, 1), jnp.nan))


def _spread_out(posed: Posed) -> Problem:
    """The problem with one more batch axis, along which the factors run."""
    problem, scales, _ = posed
    if scales is None:
        return problem
    rank = problem.rank
    problem = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, rank), problem)
    penalty = problem.penalty
    if penalty.laplace_scale is None:
        # Less noise gives the same fit as a wider prior, and leaves the prior's arrays shared.
        penalty = penalty._replace(noise=over(penalty.noise, scales))
    else:
        penalty = penalty._replace(laplace_scale=times(penalty.laplace_scale, scales[..., None]))
    return problem._replace(penalty=penalty)


def _turns(options: Options, posed: Posed) -> list[Turn]:
    """The solvers to run, quickest first. Each takes what the one before left unfinished."""
    problem = _spread_out(posed).decomposed()
    chain = solvers(problem, options)
    if posed.scales is None or problem.penalty.laplace_scale is None:
        return [partial(advance, problem, options, solver) for solver in chain]
    stages = homotopy.stages(posed.problem, posed.scales, options)
    return [
        lambda _: map_stages(stages, posed.problem.rank, options.tiling),
        *(partial(advance, problem, options, s) for s in chain if s is not splitting.stages),
    ]


def fit_along(options: Options, posed: Posed, *, careful: bool = True) -> Solution:
    """The fits, with no derivatives. Unless `careful`, some may be left unfinished."""

    def run(posed: Posed) -> Solution:
        first, *rest = _turns(options, posed)
        result = first(None)
        for turn in rest if careful else ():
            result = turn(result)
        return result

    return absorbing_vmap(run)(posed)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(options: Options, posed: Posed) -> Solution:
    return fit_along(options, posed)


@partial(_differentiable.defjvp, symbolic_zeros=True)
def _differentiable_jvp(
    options: Options, primals: tuple[Posed], tangents: tuple[Posed]
) -> tuple[Solution, Solution]:
    leaves, structure = jax.tree.flatten(*primals)
    moving = {
        k: t for k, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)
    }

    def as_fit(moved: dict[int, Array]) -> Solution:
        posed = jax.tree.unflatten(structure, [moved.get(k, leaf) for k, leaf in enumerate(leaves)])
        return solve(options, _spread_out(posed))

    return jax.jvp(as_fit, ({k: leaves[k] for k in moving},), (moving,))


@partial(jax.jit, static_argnums=0)
def _all_turns(settings: Settings, arguments: dict[str, Any], scales: Any) -> Solution:
    return _differentiable(settings.options, pose(settings, arguments, scales))


@partial(jax.jit, static_argnums=(0, 1))
def _one_turn(
    settings: Settings, turn: int, arguments: dict[str, Any], scales: Any, previous: Solution | None
) -> Solution:
    return _turns(settings.options, pose(settings, arguments, scales))[turn](previous)


def fit_all(settings: Settings, arguments: dict[str, Any], scales: Any) -> Solution:
    """Differentiable fits of a non-empty batch. Outside `jit`, solvers compile on demand."""
    settings = Settings(settings.options, settings.laplace, False)  # the rest would only recompile
    if is_concrete((arguments, scales)):
        result, turn = _one_turn(settings, 0, arguments, scales, None), 1
        if is_concrete(result):
            while (gather_status(result.status) == UNFINISHED).any():
                result, turn = _one_turn(settings, turn, arguments, scales, result), turn + 1
            return result
    return _all_turns(settings, arguments, scales)


def no_fits(batch: tuple[int, ...], p: int, dtype: np.dtype) -> Solution:
    """The fits of an empty batch."""
    floats, counts = jnp.zeros(batch, dtype), jnp.zeros(batch, jnp.int32)
    return Solution(jnp.zeros((*batch, p), dtype), floats, counts, counts, floats)
