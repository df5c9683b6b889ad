"""Factorise one dataset's Hessian: all of its posterior that does not depend on y."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options
from jaxmap._data.rows import Block
from jaxmap._linalg.elementwise import LOG_ROOT_2PI, length, ratio, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, norm, roundoff, row_dot
from jaxmap._linalg.tangents import gram_tangent, over_scale, tangent_of, with_derivative
from jaxmap._model.accuracy import EVIDENCE_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._posterior.design import KeptDesign, Rows, Scatter, matrix_of, scatter_of
from jaxmap._posterior.prior import Covariance, Precision, PreparedModel, Scales, model_stage
from jaxmap._posterior.roots import CovarianceFactor, DenseRoot, WideRoot
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.control import when
from jaxmap._solvers.correlated import preparing
from jaxmap.core.derivatives import Gains, followed, gains_of
from jaxmap.core.factor import blur_of, factorise, is_wide, tall_factor
from jaxmap.core.passes import Resolution

# Rounding moves a unit column by about one step. A direction counts as resolved while that is under
# this share of it, which keeps the variance along it right to 1e-2.
_RESOLVED_SHARE = 3e-3
# An update's step is off by the rounding of the stored rows, times the square of their gain.
_LARGEST_FEEDBACK = 1e-2
# A wide root subtracts a row's prior standard deviation from itself. What rounding leaves of that,
# in units of the noise, adds its square to the variance, and so may be this large.
_LARGEST_LEFTOVER = 0.05
# A root needs no second pass if the first has left it within this share of the caller's rounding.
_SPARE_SHARE = 1e-2

Root = DenseRoot | WideRoot


class Verdict(NamedTuple):
    """What factorising says of a root. The flags are for its last, dense columns."""

    log_volume: Array  # of `∫ exp(-δᵀA δ / 2) dδ`, times the prior's density at `loc`
    resolved: Array  # whether the covariance and the volume can be trusted
    diverges: Array  # whether the rows mix flat coefficients that they cannot tell apart
    gain: Array  # about the root's norm, for columns of length 1
    weak: Array  # the directions that rounding hides
    shaky: Array  # those along which an update's step would magnify the stored rounding


class System(NamedTuple):
    """The design, the prior, and the covariance that they give."""

    scatter: Scatter
    model: PreparedModel
    root: Root
    verdict: Verdict
    flats: Array  # how many flat directions the rows settle
    gains: Gains | None = None  # under a prior's `cov`
    block: Block | None = None  # if the scatter's root is these very rows

    def newton(self, slope: Array, offset: Array, firmly: bool = False) -> tuple[Array, Array]:
        """Return the step from `loc + offset` to the mean, and the energy less the misfit.

        The energy is twice the objective at the mean. `slope` is minus the data term's gradient.
        The step avoids the directions that rounding hides; and if `firmly`, the shaky ones.
        """
        prior, avoided = self.model.prior, self.verdict.weak | (self.verdict.shaky & firmly)
        gradient, energy = prior.gradient(offset)
        stray, pull = jnp.zeros_like(offset), slope
        if isinstance(prior, Covariance):
            # What rounding has put outside the prior's range is taken back first.
            stray = offset - dot(prior.root, dot(prior.inverse_root, offset))
            rows = self.scatter.rows / self.model.noise
            pull = slope + row_dot(dot(rows, stray), rows)
            energy += dot(stray, slope + pull)
        whitened = self.root.project((pull - gradient)[None])[0]
        whitened = jnp.where(jnp.pad(avoided, (len(whitened) - len(avoided), 0)), 0, whitened)
        step, energy = self.root.colour(whitened[None])[0] - stray, energy - dot(whitened, whitened)
        if self.gains is None:
            return step, energy
        cov, retained, hessian, _ = self.gains
        smooth_step = dot(cov, slope) - dot(retained, offset)
        smooth_energy = dot(offset, dot(hessian, offset))
        smooth_energy += dot(slope, dot(retained, offset) - smooth_step)
        return with_derivative(step, smooth_step), with_derivative(energy, smooth_energy)

    def informed(self, move: Array) -> Array:
        """Return the part of a move that the rows would decide, and not the prior."""
        root, rows, noise = lax.stop_gradient((self.root, self.scatter.rows, self.model.noise))
        pull = row_dot(dot(rows, move) / noise, rows) / noise
        return root.colour(root.project(pull[None]))[0]

    @property
    def factor(self) -> CovarianceFactor:
        """The part that a posterior keeps for its queries."""
        scatter, cov = self.scatter, None if self.gains is None else self.gains.cov
        return CovarianceFactor(
            self.root, scatter.mean, scatter.weight.value, self.model.noise, cov
        )

    @property
    def std(self) -> Array:
        """Each coefficient's standard deviation."""
        std, unbounded = self.root.marginals()
        if self.gains is not None:
            std = square_root(with_derivative(std * std, jnp.diag(self.gains.cov)))
        return jnp.where(unbounded, jnp.inf, std)

    def log_normaliser(self, fit_intercept: bool) -> Array:
        """Return the log evidence of a y that `loc` fits exactly."""
        scatter, log_noise = self.scatter, jnp.log(self.model.noise) + LOG_ROOT_2PI
        total = scatter.log_weights.value / 2 - scatter.row_count.value * log_noise
        if fit_intercept:
            total += log_noise - jnp.log(jnp.where(scatter.has_rows, scatter.weight.value, 1)) / 2
        total = jnp.where(self.verdict.diverges, jnp.inf, total + self.verdict.log_volume)
        return jnp.where(scatter.has_rows, total, 0)


def _factorised(
    scatter: Scatter, model: PreparedModel, rows: Array, scale: Array
) -> tuple[Root, Verdict]:
    """Factorise rows that are in units of the noise, and of a `cov`'s root. This is a constant."""
    scatter, prior, rows, scale = lax.stop_gradient((scatter, model.prior, rows, scale))
    stored = max(roundoff(rows), roundoff(model.dtype) ** 2)  # a root is kept in two floats
    resolution = Resolution(stored / _RESOLVED_SHARE, _SPARE_SHARE * roundoff(model.dtype))
    levels = ratio(scatter.mean.value * square_root(scatter.weight.value), length(scatter.rows, 0))
    blur, proper = (
        blur_of(jnp.ones_like(levels), levels, model.rounding),
        ~jnp.isposinf(scale).any(),
    )
    if isinstance(prior, Precision):
        blur, proper = jnp.where(prior.root.any(1), 0, blur), prior.rank == len(scale)
        factor = tall_factor(rows, scale, resolution, blur, prior.root.T, prior.remainder)
    else:
        factor = (factorise if isinstance(prior, Scales) else tall_factor)(
            rows, scale, resolution, blur
        )
    (columns, weak), (_, kept, wide, rest) = factor.inverse, factor.roots
    slack = factor.unit / factor.floor * roundoff(model.dtype) ** 0.5
    root: Root = DenseRoot(
        Pair.of(columns.T * factor.unit[None]), weak & ~proper, slack, factor.untouched
    )
    shaky = jnp.sum(columns * columns, 0) * stored > _LARGEST_FEEDBACK
    verdict = Verdict(
        factor.log_volume,
        ~factor.singular,
        (weak & ~proper).any(),
        factor.inverse_norm**0.5,
        weak,
        shaky,
    )
    if kept is None or wide is None or rest is None:
        return root, verdict
    assert isinstance(root, DenseRoot)
    fixed = Pair.of(jnp.concatenate([row_dot(rows * rest[None], wide), wide]))
    precise = stored * length(rows * rest[None], 1).max() < _LARGEST_LEFTOVER
    diverges = verdict.diverges | (factor.surplus & rows.any(0)).any()
    root = WideRoot(root, kept, Pair.of(rows[:, kept]), fixed, rest, factor.surplus)
    return root, verdict._replace(resolved=verdict.resolved & precise, diverges=diverges)


def _moving(
    root: Root, rows: Array, noise: Array, scale: Array, rest: Array | None
) -> tuple[Root, Array]:
    """Give a root the derivatives of its rows, the noise, its prior and the `rest` of its matrix.

    Also return a number that has the derivatives of the log volume.
    """
    if isinstance(root, WideRoot):
        rows, others = rows / noise, jnp.where(root.scale > 0, scale, 0)
        scaled = rows * others[None]
        wide, log_determinant = followed(root.fixed.value[len(scale) :], gram_tangent(scaled.T))
        kept_scale = jnp.where(root.scale > 0, 0, scale)[root.kept]

        def of_kept(_: tuple) -> tuple[Root, Array]:
            return _moving(
                root.inner,
                row_dot(wide, rows[:, root.kept]),
                jnp.ones_like(noise),
                kept_scale,
                None,
            )

        still: tuple[Root, Array] = root.inner, jnp.zeros((), rows.dtype)
        inner, volume = when(kept_scale.any(), of_kept, still)
        fixed = Pair.of(jnp.concatenate([row_dot(scaled, wide), wide]))
        assert isinstance(inner, DenseRoot)
        moved = WideRoot(inner, root.kept, Pair.of(rows[:, root.kept]), fixed, others, root.flat)
        return moved, volume - log_determinant / 2
    directions = lax.stop_gradient(root.directions.value)
    columns = jnp.where(root.unbounded[None], 0, directions.T)
    # In units of the standard deviations no square overflows.
    unit = length(columns, 1)
    ridge = over_scale(unit, scale)
    matrix = jnp.diag(ridge * ridge) + (0 if rest is None else rest * unit[:, None] * unit[None])
    matrix += gram_tangent(rows, unit / noise)
    columns, log_determinant = followed(ratio(columns, unit[:, None]), matrix)
    directions = jnp.where(root.unbounded[:, None], directions, columns.T * unit[None])
    volume = jnp.log(jnp.where(ridge > 0, ridge, 1)).sum() - log_determinant / 2
    return root._replace(directions=Pair.of(directions)), volume


def _system(
    is_smooth: bool,
    design: tuple[Scatter, Block | None],
    model: PreparedModel,
    known: CovarianceFactor | None,
) -> System:
    """Factorise, unless the root is `known`; and if it `is_smooth`, give the root derivatives."""
    (scatter, block), prior, p = design, model.prior, design[0].rows.shape[1]
    rows, turned = scatter.rows / model.noise, scatter.rows
    rest = tangent = (
        None if scatter.tangent is None else scatter.tangent / model.noise / model.noise
    )
    scale = jnp.full(p, jnp.inf, rows.dtype)
    if isinstance(prior, Scales):
        scale = jnp.broadcast_to(prior.scale, p)
    elif isinstance(prior, Precision):
        rest = prior.remainder + (0 if tangent is None else tangent)
    else:
        # The unknowns are v in `coef = loc + root · v`, whose root a stored one no longer shows.
        turned, scale, known = dot(turned, prior.root), jnp.ones_like(scale), None
        rest = None if tangent is None else dot(prior.root.T, dot(tangent, prior.root))
    if known is None:
        root, verdict = _factorised(scatter, model, turned / model.noise, scale)
    else:
        root, zero = known.root, jnp.zeros((), rows.dtype)
        unbounded = (root if isinstance(root, DenseRoot) else root.inner).unbounded
        verdict = Verdict(zero, zero == 0, unbounded.any(), zero, unbounded, unbounded)
    if is_smooth:
        root, volume = _moving(root, turned, model.noise, scale, rest)
        verdict = verdict._replace(log_volume=verdict.log_volume + tangent_of(volume))
    dense = root if isinstance(root, DenseRoot) else root.inner
    flats = jnp.isposinf(scale if isinstance(root, DenseRoot) else scale[root.kept]).sum(
        dtype=rows.dtype
    )
    gains = None
    if isinstance(prior, Precision):
        flats, log_volume = p - prior.rank, verdict.log_volume + prior.log_density_at_loc
        verdict = verdict._replace(log_volume=log_volume, resolved=verdict.resolved & prior.clear)
    elif isinstance(prior, Covariance):
        inner = dense.directions.value.T
        coloured = dot(prior.root, inner)
        root = dense._replace(directions=Pair.of(coloured.T))
        gains, hessian_root = gains_of(
            rows, tangent, prior.matrix, coloured, inner, verdict.log_volume
        )
        is_exact = norm(dot(hessian_root, prior.error_root)) ** 2 < EVIDENCE_ERROR / 3
        verdict = verdict._replace(
            log_volume=gains.log_volume, resolved=verdict.resolved & is_exact
        )
    unsettled = jnp.sum(jnp.append(dense.untouched, dense.unbounded), dtype=rows.dtype)
    return System(scatter, model, root, verdict, jnp.maximum(flats - unsettled, 0), gains, block)


def layout(design: KeptDesign, penalty: Penalty) -> tuple[int, int, bool]:
    """Return the design's rows and columns, and whether its root is a `WideRoot`."""
    n, p = matrix_of(design).shape[-2:]
    return n, p, bool(penalty.scales) and is_wide(n, p)


def system_stages(
    design: KeptDesign,
    penalty: Penalty,
    options: Options,
    is_smooth: bool = False,
    known: CovarianceFactor | None = None,
) -> list[Stage]:
    """Return the stages that take a design and a penalty to a `System`; see `_system`."""
    n, p, wide = layout(design, penalty)

    def summarise(_: None, design: KeptDesign) -> tuple[Scatter, Block | None]:
        block = design.block(options.fit_intercept) if isinstance(design, Rows) else None
        return scatter_of(block or design, options.fit_intercept), block

    def whiten(state: tuple, parameter: Array | None) -> tuple[Scatter, Block | None]:
        (weights, correlation), X = state
        return summarise(None, Rows(X, weights, correlation._at(parameter)))

    first = [Stage(summarise, design, n * p)]
    if isinstance(design, Rows) and design.correlation is not None:
        first = preparing(design.X, design.weights, design.correlation, options)
        first.append(Stage(whiten, design.correlation._parameter, 3 * n * p))
    use, floats = partial(_system, is_smooth), 4 * p * (n if wide else p)
    return [*first, model_stage(penalty, options, use, lax.stop_gradient(known), floats)]
