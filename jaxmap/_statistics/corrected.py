"""The bias and the degrees of freedom of each test under a sandwich, found once for a design."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap._data.problem import (
    Options,
    Problem,
    Solver,
    Target,
    blank,
    decomposed,
    takes_whole_batch,
)
from jaxmap._data.rows import by_row
from jaxmap._kernels import call as kernels
from jaxmap._linalg.elementwise import ratio, square_root
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.arrays import gathered
from jaxmap._model.caller import warn_caller
from jaxmap._model.model import Model
from jaxmap._model.status import ConvergenceWarning, Status
from jaxmap._runtime.chunks import Stage
from jaxmap._solvers import cascade
from jaxmap._solvers.cascade import Task, map_widely, staged
from jaxmap._statistics import moments
from jaxmap._statistics.basis import Basis, basis_of, independent_contrasts
from jaxmap._statistics.moments import Moments, Pairs, Source

# Under clusters there is a second working model, in which their rows share this much noise.
_MOSTLY_SHARED = 0.95
# A contrast rests on one row or cluster if that alone decides this share of its variance.
_HIDDEN_SHARE = 1e-4


class SandwichDesign(NamedTuple):
    """What a posterior keeps for its sandwich's tests. All but the last may be shared."""

    X: Array
    weights: Array | None  # under a likelihood, the curvatures
    kept: Array | None  # the share of each row's weight that has not decayed
    errors: Any
    model: Model  # the prior and the noise of the fit
    shared_noise: Array  # each dataset's share of a cluster's mean noise that its rows have alike


class Correction(NamedTuple):
    """For each test, its `Moments` at the dataset's own noise; and what it can test at all."""

    bias: Array
    doubt: Array
    own_doubts: Array
    rank: Array  # 0 if a contrast rests on one row or cluster


class _Design(NamedTuple):
    basis: Basis
    pairs: Pairs
    sources: list[Source]
    hidden: Array


class _Found(NamedTuple):
    sources: list[Moments]
    rank: Array
    status: Array


def _design(options: Options, _: None, given: tuple) -> _Design:
    X, weights, penalty, kept, errors = given
    basis = basis_of(options, X, weights, penalty)
    roots, present = square_root(basis.weights), basis.weights > 0
    Z = by_row(roots, basis.Z)
    pairs = errors._pairs(jnp.sum(Z * Z, 1), present)
    sources = [Source.of(Z, None if kept is None else partial(by_row, kept))]
    if pairs.totals is not None:
        sizes = pairs.totals(present[:, None].astype(Z.dtype))[:, 0]
        unit = ratio(ratio(present.astype(Z.dtype), sizes).sum(), basis.weights.sum())

        def times(values: Array) -> Array:
            alike = unit * by_row(roots, pairs.totals(by_row(roots, values)))
            return (1 - _MOSTLY_SHARED) * sources[0].times(values) + _MOSTLY_SHARED * alike

        sources.append(Source.of(Z, times))
    return _Design(basis, pairs, sources, moments.hidden_parts(pairs, lax.stop_gradient(Z)))


def _of_test(design: _Design, contrasts: Array) -> _Found:
    Z, along = design.sources[0].Z, design.basis.along(contrasts).T
    G, hidden = dot(Z, along), dot(Z, dot(design.hidden, along))
    gram = row_dot(G, G)
    root, pivots = independent_contrasts(gram)
    G, is_shown = dot(G, root), jnp.sum(dot(hidden, root) ** 2) < _HIDDEN_SHARE
    of_source = moments.of_several if len(gram) > 1 else moments.of_one
    rank = jnp.where(is_shown, jnp.sum(pivots > 0, dtype=G.dtype), 0)
    sources = [of_source(design.pairs, source, G) for source in design.sources]
    return _Found(sources, rank, jnp.int32(Status.CONVERGED.value))


def _stages(problem: Problem[tuple], options: Options) -> list[Stage]:
    (n, p), (kept, errors, contrasts) = problem.X.shape[-2:], problem.extra
    given = *problem.design, decomposed(problem.penalty, options), kept, errors
    floats = n * (p + 1) * (1 if errors.clusters is None else 3)
    return [
        Stage(partial(_design, options), given, 3 * floats),
        Stage(_of_test, contrasts, 2 * floats + 3 * n * contrasts.shape[-2]),
    ]


@takes_whole_batch
def _by_kernel(problem: Problem[tuple], options: Options, _: None) -> _Found:
    (errors, contrasts), p = problem.extra[1:], problem.X.shape[-1]
    level = contrasts[..., 0, p:] if contrasts.shape[-1] > p else 0.0
    given = {"init": contrasts[..., 0, :p], "lower": level, "upper": _MOSTLY_SHARED}
    shapes = {"sums": blank(problem.X.dtype, 7), "status": blank(np.int32)}
    problem = kernels.operands(problem, **given, **errors._operands)
    found = kernels.run("Correction", problem, options, shapes)
    *sums, rank = jnp.unstack(found["sums"], axis=-1)
    both = (sums[:3], sums[3:])[: 1 if errors.clusters is None else 2]
    sources = [Moments(bias, doubt, doubt[..., None], size) for bias, doubt, size in both]
    return _Found(sources, rank, found["status"])


def _solvers(problem: Problem[tuple], options: Options) -> list[Solver]:
    kept, _, contrasts = problem.extra
    is_plain = kept is None and contrasts.shape[-2] == 1
    quick = is_plain and kernels.has_basis("Correction", problem, options)
    return [*[_by_kernel] * quick, staged(_stages, wide=True)]


def _shapes(problem: Problem[tuple], _: Options) -> _Found:
    (_kept, errors, contrasts), number = problem.extra, blank(problem.X.dtype)
    one = Moments(number, number, blank(number.dtype, contrasts.shape[-2]), number)
    return _Found([one] * (1 if errors.clusters is None else 2), number, blank(np.int32))


def _smooth(moving: Problem, _standing: Problem, _answers: _Found, options: Options) -> dict:
    found = map_widely(_stages, options, moving, moving.rank, _shapes(moving, options))
    return {"sources": found.sources}


_TASK = Task(_solvers, _shapes, _smooth)


def correction(options: Options, design: SandwichDesign, contrasts: Array) -> Correction:
    """Correct each of the `(..., m)` joint tests of some aligned `(..., m, q, p)` contrasts."""
    X, weights, kept, errors, model, _ = design
    rank, penalty = contrasts.ndim - 2, model.prior._penalty(model.noise.scale)
    given = Problem(X, weights, penalty, Target(None, None), extra=(kept, errors))  # type: ignore[arg-type]
    problem = jax.tree.map(partial(jnp.expand_dims, axis=rank - 1), given)
    problem = problem._replace(extra=(*problem.extra, contrasts))
    sources, ranks, _ = cascade.differentiable(_TASK, options, problem)
    apart, alike = sources[0], sources[-1]
    if errors.clusters is None:
        return Correction._make([*apart[:3], ranks])
    # As Imbens and Kolesár do, each dataset takes the share of common noise that it shows.
    share = jnp.minimum(design.shared_noise / _MOSTLY_SHARED, 1)[..., None]
    share = ratio(share * alike.size, share * alike.size + (1 - share) * apart.size)
    mixed = (
        a + jnp.expand_dims(share, range(rank, a.ndim)) * (b - a)
        for a, b in zip(apart[:3], alike[:3], strict=True)
    )
    return Correction._make([*mixed, ranks])


def warn_of_unserved(test: Any) -> None:
    """Warn if some of a sandwich's tests have standard errors, and yet no p-value."""
    std, is_lost = gathered(test.std), np.isnan(gathered(test.log_p_value))
    has_error = ((std > 0) & np.isfinite(std)).all(tuple(range(is_lost.ndim, std.ndim)))
    if (is_lost & has_error).any():
        warn_caller(
            "Some tests are NaN, since the residuals cannot show their variance: one row or one "
            "cluster alone identifies a contrast, as it does a cluster's own level, or there are "
            "too few clusters for so many contrasts. Test fewer, or use a RandomEffect.",
            ConvergenceWarning,
        )
