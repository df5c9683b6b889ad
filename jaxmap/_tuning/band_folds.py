"""Cross-validate a scale for each group.

The τ of the groups are a strength times a mixture that sums to 1. For each of a fixed set of
mixtures and each fold, one eigendecomposition serves every response and strength. The strength is
a ratio of signal to noise, so it changes little with the mixture, and each response tries only
those near its best so far.
"""

import itertools
from functools import cache, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._linalg import lapack
from jaxmap._linalg.products import apply, dot, roundoff, row_dot
from jaxmap._model.accuracy import ACCEPTED_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._model.status import UNFINISHED, Status, status_of
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import alike, fori_loop, select
from jaxmap._tuning import bands
from jaxmap._tuning.bands import Bands, mixed
from jaxmap._tuning.choice import Choice
from jaxmap._tuning.directions import project
from jaxmap._tuning.folds import contiguous_labels
from jaxmap._tuning.request import Settings

# About how many mixtures are tried, and how many strengths for each: with few directions, where a
# score is more sharply curved and costs little, and with more than this many.
_FINE, _COARSE, _FEW_DIRECTIONS = (200, 7), (64, 3), 100
# A group's least share of a mixture, unless it has none, is that of the largest over this.
_WIDEST_RATIO = 1e4
_LARGEST_SPACING = 6.0
# The even mixture is tried at these strengths, and the others this far to each side of the best.
_STRENGTHS, _REACH = np.geomspace(1e-4, 1e8, 25), 3.0
# A chunk repeats the decompositions, so it may hold this many floats to make them worth while.
_CHUNK_FLOATS = 2**26
# A residual is off by up to about this many roundings of y.
_ROUNDINGS = 64


@cache
def _mixtures(count: int, budget: int) -> np.ndarray:
    """A lattice of ratios, the most even first; or for many groups, seeded draws."""
    levels = 2
    while (
        count > 1
        and (levels + 1) ** count - levels**count <= budget + count
        and levels < budget // 6
    ):
        levels += 1
    if levels > 2:
        spacing = min(_WIDEST_RATIO ** (1 / (levels - 2)), _LARGEST_SPACING)
        ratios = itertools.product([*spacing ** -np.arange(levels - 1), 0], repeat=count)
        mixtures = np.array([mixture for mixture in ratios if max(mixture) == 1])
    else:
        draws = np.random.default_rng(0).gamma(
            np.resize([0.1, 0.3, 1], (budget, 1)), size=(budget, count)
        )
        alone = np.eye(count)
        mixtures = np.r_[np.ones((1, count)), alone, 1 - alone, draws][: 1 if count == 1 else None]
    mixtures = mixtures / mixtures.sum(1, keepdims=True)
    return mixtures[np.argsort((mixtures**2).sum(1), kind="stable")]


class _Fold(NamedTuple):
    """The training rows and the held-out ones, each reduced to no more rows than columns."""

    training: Array  # which rows
    held_out: Array  # their indices, padded with one beyond the last
    flat_solver: Array  # from the flat directions' correlations on the training rows to their fit
    bases: tuple[Array | None, Array | None]
    kernels: Array  # training by training, for each group
    cross: Array  # held-out by training
    sound: Array

    def parts(self, flat: Array, values: Array) -> tuple[Array, Array]:
        """Return the two sets of rows, less what the flat directions fit on the first."""
        mask = self.training.reshape(-1, *(1,) * (values.ndim - 1))
        values = values - dot(
            flat, dot(self.flat_solver, row_dot(flat, jnp.where(mask, values, 0)))
        )
        return jnp.where(mask, values, 0), values.at[self.held_out].get(mode="fill", fill_value=0)


def _flat_basis(groups: Bands) -> Array:
    design = groups.design
    flat = jnp.pad(design.flat, (0, int(design.level is not None)), constant_values=True)
    return jnp.where(flat[None], design.whole_basis, 0)


def _folds(settings: Settings, groups: Bands, labels: Array | None) -> tuple[Bands, _Fold, Array]:
    present, flat = groups.design.columns.row_scale > 0, _flat_basis(groups)
    labels = contiguous_labels(present, settings.folds) if labels is None else labels
    size = settings.largest_fold or -(-len(present) // settings.folds)

    def fold(label: Array) -> _Fold:
        training = present & (labels != label)
        held_out = jnp.nonzero(present & ~training, size=size, fill_value=len(present))[0]
        unused = jnp.diag(1 - flat.any(0).astype(flat.dtype))
        gram = row_dot(jnp.where(training[:, None], flat, 0), flat) + unused
        solver = lapack.solve(gram, jnp.eye(len(gram), dtype=gram.dtype))
        sound = jnp.abs(solver).max() * roundoff(gram) ** 0.5 < 1
        bare = _Fold(
            training, held_out, jnp.where(sound, solver, 0), (None, None), flat, flat, sound
        )
        reduced = [
            lapack.qr(rows) if len(rows) > rows.shape[1] else (None, rows)
            for rows in bare.parts(flat, groups.columns)
        ]
        bases, (own, other) = zip(*reduced, strict=True)
        return bare._replace(
            bases=bases, kernels=groups.kernels(own, own), cross=groups.kernels(other, own)
        )

    tested = jnp.sum(present & (labels >= 0), dtype=flat.dtype)
    return groups, lax.map(fold, jnp.arange(settings.folds, dtype=labels.dtype)), tested


def _search(
    settings: Settings,
    dtype: DTypeLike | None,
    prepared: tuple[Bands, _Fold, Array],
    arguments: tuple[Penalty, Target],
) -> Choice:
    """Try every mixture. Products with y are in `dtype`, and decompositions in the widest."""
    (groups, folds, tested), (penalty, target) = prepared, arguments
    response, flat = project(groups.design, target), _flat_basis(groups)
    wide = flat.dtype
    dtype = dtype or wide

    def reduced(fold: _Fold) -> tuple[Array, Array, Array]:
        own, other = fold.parts(flat, response.residual)
        own = own if fold.bases[0] is None else row_dot(own, fold.bases[0])
        rest = jnp.zeros((), wide)
        if (basis := fold.bases[1]) is not None:
            along = row_dot(other, basis)
            other, rest = along, jnp.sum((other - apply(basis, along)) ** 2)
        return own.astype(dtype), other.astype(dtype), rest

    sides, targets, rests = lax.map(reduced, folds)

    def errors(mixture: Array, strengths: Array) -> Array:
        def add_fold(total: Array, fold: tuple[Array, ...]) -> tuple[Array, None]:
            kernels, cross, side, held_out = fold
            values, vectors = lapack.eigh(mixed(mixture, kernels))
            reach = dot(mixed(mixture, cross), vectors).astype(dtype)
            along = row_dot(side, vectors.astype(dtype))
            values = jnp.maximum(values, 0).astype(dtype)
            shrunk = along[None] / (values[None] + (1 / strengths).astype(dtype)[:, None])
            predicted = lax.optimization_barrier(dot(shrunk, reach.T))
            return total + jnp.sum((held_out[None] - predicted) ** 2, 1).astype(wide), None

        first = alike(jnp.zeros_like(strengths) + rests.sum(), sides)
        return lax.scan(add_fold, first, (folds.kernels, folds.cross, sides, targets))[0]

    budget, points = _FINE if sides.shape[1] <= _FEW_DIRECTIONS else _COARSE
    mixtures = jnp.asarray(_mixtures(len(groups.units), budget), wide)
    ends = _STRENGTHS[0], jnp.minimum(groups.largest_tau, _STRENGTHS[-1])

    def best_of(mixture: Array, strengths: Array) -> tuple[Array, Array, Array]:
        strengths = jnp.clip(strengths, *ends)
        found = errors(mixture, strengths)
        return found.min(), strengths[jnp.argmin(found)], mixture

    def attempt(k: Array, best: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        found = best_of(
            mixtures[k], best[1] * jnp.asarray(_REACH ** np.linspace(-1, 1, points), wide)
        )
        return select(found[0] < best[0], found, best)

    first = best_of(mixtures[0], jnp.asarray(_STRENGTHS, wide))
    squares, strength, mixture = fori_loop(len(mixtures), attempt, first)

    mean_square, noise = squares / jnp.maximum(tested, 1), penalty.noise
    if settings.tunes_noise:
        noise = jnp.where(
            tested > 0, jnp.maximum(jnp.sqrt(mean_square), response.floor) * response.size, 1
        )
    valid = response.valid & penalty.valid() & ((tested > 0) | (groups.design.rows == 0))
    sound = groups.design.sound & ~groups.design.loses_column & folds.sound.all()
    status = status_of(sound & jnp.isfinite(squares), valid)
    lost = (
        squares * ACCEPTED_ERROR**2 < (_ROUNDINGS * roundoff(dtype)) ** 2 * response.sum_of_squares
    )
    status = jnp.where(
        lost & (dtype != wide) & (status == Status.CONVERGED.value), UNFINISHED, status
    )
    at_edge = (strength <= ends[0]) | (strength >= ends[1])
    scales = groups.scales(strength * mixture, noise, penalty)
    return Choice(scales, noise, mean_square * response.size**2, status, at_edge)


def stages(
    settings: Settings, problem: Problem, options: Options, quick: bool = False
) -> list[Stage]:
    """The pipeline for `groups` and `"cv"`. If `quick`, it may leave datasets unfinished."""
    n, p = problem.X.shape[-2:]
    rank, own = min(n, p), (problem.penalty, problem.target)
    shared = min(_COARSE[0] * settings.folds * n * rank, _CHUNK_FLOATS)
    search = partial(_search, settings, options.dtype if quick else None)
    return [
        *bands.stages(settings.groups, problem, options),
        Stage(partial(_folds, settings), problem.extra.labels, shared),
        Stage(search, own, n + 2 * settings.folds * rank),
    ]
