"""Factorise one dataset's Hessian: all of its posterior that does not depend on y."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._batching.chunks import Stage
from jaxmap._data.problem import Options
from jaxmap._linalg import augmented
from jaxmap._linalg.elementwise import LOG_ROOT_2PI, length, ratio, square_root
from jaxmap._linalg.pairs import Pair
from jaxmap._linalg.products import dot, norm, row_dot
from jaxmap._model.accuracy import BLUR_ROUNDINGS, EVIDENCE_ERROR
from jaxmap._model.priors.penalty import Penalty
from jaxmap._posterior.design import KeptDesign, Rows, Scatter, matrix_of, scatter_of
from jaxmap._posterior.factor import CovarianceFactor, DenseRoot, WideRoot
from jaxmap._posterior.gains import Gains, gains_of
from jaxmap._posterior.inverse_root import Inverse, invert, stored_roundoff
from jaxmap._posterior.model import Covariance, Precision, PreparedModel, Scales, model_stage
from jaxmap._posterior.rules import over_scale, with_derivative
from jaxmap._solvers.correlated import preparing

# A wide root subtracts a row's prior standard deviation from itself. What rounding leaves of that,
# in units of the noise, adds its square to the variance, and so may be this large.
_LARGEST_LEFTOVER = 0.05


class System(NamedTuple):
    """The design, the prior, and the covariance that they give."""

    scatter: Scatter
    model: PreparedModel
    root: DenseRoot | WideRoot
    inverse: Inverse  # behind the root's last columns; under a prior's `cov`, in its units
    flats: Array  # how many flat directions the rows settle
    log_volume: Array  # of `∫ exp(-δᵀA δ / 2) dδ`, times the prior's density at `loc`
    resolved: Array  # whether the covariance and the volume can be trusted
    diverges: Array  # whether the rows mix flat coefficients that they cannot tell apart
    gains: Gains | None = None  # under a prior's `cov`

    def newton(self, slope: Array, offset: Array, firmly: bool = False) -> tuple[Array, Array]:
        """Return the step from `loc + offset` to the mean, and the energy less the misfit.

        The energy is twice the objective at the mean. `slope` is minus the data term's gradient.
        The step avoids the directions that rounding hides; and if `firmly`, the shaky ones.
        """
        prior, avoided = self.model.prior, self.inverse.weak | (self.inverse.shaky & firmly)
        if not isinstance(prior, Covariance):
            gradient, energy = prior.gradient(offset)
            whitened = self.root.project((slope - gradient)[None])[0]
            whitened = jnp.where(jnp.pad(avoided, (len(whitened) - len(avoided), 0)), 0, whitened)
            return self.root.colour(whitened[None])[0], energy - jnp.sum(whitened * whitened)
        assert self.gains is not None
        # What rounding has put outside the prior's range is taken back first.
        standard = dot(prior.inverse_root, offset)
        stray, rows = offset - dot(prior.root, standard), self.scatter.rows / self.model.noise
        pull = row_dot(dot(rows, stray), rows)
        whitened = self.root.project((slope + pull)[None])[0] - dot(standard, self.inverse.columns)
        whitened = jnp.where(avoided, 0, whitened)
        step = self.root.colour(whitened[None])[0] - stray
        energy = dot(standard, standard) - jnp.sum(whitened**2) + dot(stray, 2 * slope + pull)
        cov, retained, hessian, _ = self.gains
        smooth_step = dot(cov, slope) - dot(retained, offset)
        smooth_energy = dot(offset, dot(hessian, offset))
        smooth_energy += dot(slope, dot(retained, offset) - smooth_step)
        return with_derivative(step, smooth_step), with_derivative(energy, smooth_energy)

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
        total = jnp.where(self.diverges, jnp.inf, total + self.log_volume)
        return jnp.where(scatter.has_rows, total, 0)


def _dense(
    scatter: Scatter,
    model: PreparedModel,
    inverse: Inverse,
    untouched: Array,
    flats: Array | float,
    log_height: Array | float,
) -> System:
    """Complete a system from its Hessian's inverse, and the prior's flat directions and height."""
    root = DenseRoot(Pair.of(inverse.columns.T), inverse.unbounded, inverse.slack, untouched)
    log_volume = log_height - inverse.log_determinant / 2
    unsettled = jnp.sum(jnp.append(untouched, inverse.unbounded), dtype=log_volume.dtype)
    verdicts = ~inverse.weak.any(), inverse.unbounded.any()
    settled = jnp.maximum(flats - unsettled, 0)
    return System(scatter, model, root, inverse, settled, log_volume, *verdicts)


def _unit(scale: Array, lengths: Array) -> Array:
    """Estimate each standard deviation given the others. In those units no square overflows."""
    unit = lax.stop_gradient(jnp.minimum(scale, 1 / lengths))
    return jnp.where(scale == 0, scale, jnp.where(jnp.isposinf(unit), 1, unit))


def _blur(scatter: Scatter, model: PreparedModel) -> Array:
    """How far rounding X may have moved each column, as a share of its length about the mean."""
    level = scatter.mean.value * square_root(scatter.weight.value)
    growth = jnp.hypot(1, ratio(*lax.stop_gradient((level, length(scatter.rows, 0)))))
    return BLUR_ROUNDINGS * model.rounding * growth


def _under_scales(
    scatter: Scatter,
    model: PreparedModel,
    scale: Array,
    unit: Array,
    rows: Array,
    gram: Array,
    blur: Array,
) -> System:
    """Factorise under independent priors, from rows whose columns were multiplied by `unit`."""
    flat = jnp.isposinf(scale)
    untouched = flat & ~rows.any(0)
    ridge = jnp.where((unit == 0) | untouched, 1, over_scale(unit, scale))
    rows, gram = jnp.concatenate([rows, jnp.diag(ridge)]), gram + jnp.diag(ridge * ridge)
    # With no prior, what the inputs' own rounding has made is no direction.
    blur = jnp.where(flat & ~untouched, blur * length(rows, 0), 0)
    inverse = invert(rows, gram, model.dtype, ~flat.any(), untouched, blur=blur)
    slack = lax.stop_gradient(unit) * inverse.slack
    inverse = inverse._replace(columns=unit[:, None] * inverse.columns, slack=slack)
    # A flat prior has density 1, and an untouched coefficient is not integrated at all.
    heights = jnp.log(jnp.where(flat, unit, ridge)) + jnp.where(flat, LOG_ROOT_2PI, 0)
    log_height = jnp.where(untouched, 0, heights).sum()
    return _dense(scatter, model, inverse, untouched, flat.sum(dtype=unit.dtype), log_height)


def _under_precision(scatter: Scatter, model: PreparedModel, prior: Precision) -> System:
    rows, gram = scatter.whitened(model.noise)
    blur = jnp.where(prior.root.any(1), 0, _blur(scatter, model) * length(rows, 0))
    gram += dot(prior.root, prior.root.T) + prior.remainder
    rows = jnp.concatenate([rows, prior.root.T])
    untouched = ~rows.any(0)
    rows = jnp.concatenate([rows, jnp.diag(untouched.astype(rows.dtype))])
    proper = prior.rank == len(gram)
    inverse = invert(rows, gram, model.dtype, proper, untouched, prior.remainder, blur)
    log_height = prior.log_density_at_loc + jnp.sum(~untouched, dtype=rows.dtype) * LOG_ROOT_2PI
    system = _dense(scatter, model, inverse, untouched, len(gram) - prior.rank, log_height)
    return system._replace(resolved=system.resolved & prior.clear)


def _under_covariance(scatter: Scatter, model: PreparedModel, prior: Covariance) -> System:
    """Factorise for v in `coef = loc + root · v`, whose prior is standard normal."""
    rows, gram = scatter.whitened(model.noise)
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    hessian = dot(prior.root.T, dot(gram, prior.root)) + identity
    inverse = invert(jnp.concatenate([dot(rows, prior.root), identity]), hessian, model.dtype)
    coloured = inverse._replace(columns=dot(prior.root, inverse.columns))
    system = _dense(scatter, model, coloured, jnp.zeros_like(inverse.weak), 0, 0)
    gains, hessian_root = gains_of(rows, gram, prior, coloured.columns, system.log_volume)
    resolved = norm(dot(hessian_root, prior.error_root)) ** 2 < EVIDENCE_ERROR / 3
    resolved &= system.resolved
    return system._replace(
        inverse=inverse, log_volume=gains.log_volume, resolved=resolved, gains=gains
    )


def _wide(scatter: Scatter, model: PreparedModel, scale: Array) -> System:
    rows = scatter.rows / model.noise
    lengths = lax.stop_gradient(length(rows, 0))
    flatness = jnp.where(lengths > 0, lengths * lax.stop_gradient(scale), 0)
    kept = lax.top_k(flatness, len(rows) + 1)[1]
    rest_scale = scale.at[kept].set(0)
    flat = jnp.isposinf(rest_scale)
    rest_scale = jnp.where(flat, 0, rest_scale)
    rest = rows * rest_scale[None]
    stacked = jnp.concatenate([rest.T, jnp.eye(len(rows), dtype=rows.dtype)])
    kernel = invert(stacked, row_dot(stacked, stacked), model.dtype)

    whitened = dot(kernel.columns.T, rows[:, kept])
    unit = _unit(scale[kept], length(whitened, 0))
    whitened *= unit[None]
    gram, blur = row_dot(whitened, whitened), _blur(scatter, model)[kept]
    inner = _under_scales(scatter, model, scale[kept], unit, whitened, gram, blur)
    assert isinstance(inner.root, DenseRoot)
    diverges = inner.diverges | (flat & (lengths > 0)).any()
    precise = stored_roundoff(rows, model.dtype) * length(rest, 1).max() < _LARGEST_LEFTOVER
    fixed = Pair.of(dot(stacked, kernel.columns))
    return inner._replace(
        root=WideRoot(inner.root, kept, Pair.of(rows[:, kept]), fixed, rest_scale, flat),
        log_volume=inner.log_volume - kernel.log_determinant / 2,
        resolved=inner.resolved & ~kernel.weak.any() & ~diverges & precise,
        diverges=diverges,
    )


def _factorise(scatter: Scatter, model: PreparedModel) -> System:
    if isinstance(model.prior, Precision):
        return _under_precision(scatter, model, model.prior)
    if not isinstance(model.prior, Scales):
        return _under_covariance(scatter, model, model.prior)
    scale = jnp.broadcast_to(model.prior.scale, scatter.rows.shape[1])
    if scatter.is_wide:
        return _wide(scatter, model, scale)
    unit = _unit(scale, length(scatter.rows, 0) / model.noise)
    rows, gram = scatter.whitened(model.noise, unit)
    return _under_scales(scatter, model, scale, unit, rows, gram, _blur(scatter, model))


def layout(design: KeptDesign, penalty: Penalty) -> tuple[int, int, bool]:
    """Return the design's rows and columns, and whether its root is a `WideRoot`."""
    n, p = matrix_of(design).shape[-2:]
    return n, p, bool(penalty.scales) and augmented.is_wide(n, p)


def system_stages(design: KeptDesign, penalty: Penalty, options: Options) -> list[Stage]:
    """Return the stages that take a design and a penalty to a `System`."""
    n, p, wide = layout(design, penalty)

    def summarise(_: None, design: KeptDesign) -> Scatter:
        scatter = scatter_of(design, options.fit_intercept)
        return scatter if wide else scatter.squared()

    def whiten(state: tuple, parameter: Array | None) -> Scatter:
        (weights, correlation), X = state
        return summarise(None, Rows(X, weights, correlation._at(parameter)))

    first = [Stage(summarise, design, 3 * n * p)]
    if isinstance(design, Rows) and design.correlation is not None:
        first = preparing(design.X, design.weights, design.correlation, options)
        first.append(Stage(whiten, design.correlation._parameter, 3 * n * p))
    return [*first, model_stage(penalty, options, _factorise, 4 * p * (n if wide else p))]
