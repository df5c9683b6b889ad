"""The noise and a Gaussian prior's scales or matrix, checked and prepared for a posterior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap._data.problem import Options, decomposed
from jaxmap._linalg.elementwise import LOG_ROOT_2PI, reciprocal, square_root
from jaxmap._linalg.pairs import split, widest
from jaxmap._linalg.products import dot, power_of_two, row_dot
from jaxmap._linalg.semidefinite import Spectrum, pseudo_inverse
from jaxmap._linalg.tangents import over_scale, with_derivative, with_rule
from jaxmap._model.likelihoods.gaussian import is_noise
from jaxmap._model.priors.penalty import Penalty
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.stages import map_stages


class Scales(NamedTuple):
    """A prior under which the coefficients are independent."""

    scale: Array

    def gradient(self, offset: Array) -> tuple[Array, Array]:
        """Return `P offset` and `offsetᵀ P offset`, where P is the precision."""
        whitened = over_scale(offset, self.scale)
        return over_scale(whitened, self.scale), jnp.sum(whitened * whitened)


class Precision(NamedTuple):
    """A prior with precision `P = root rootᵀ + remainder`: a constant root, a tiny remainder."""

    root: Array
    remainder: Array
    log_density_at_loc: Array
    rank: Array
    clear: Array  # whether its rank is beyond doubt

    def gradient(self, offset: Array) -> tuple[Array, Array]:
        """Return `P offset` and `offsetᵀ P offset`, with little rounding in the null space."""
        whitened, rest = row_dot(offset, self.root), dot(self.remainder, offset)
        return dot(self.root, whitened) + rest, dot(whitened, whitened) + dot(offset, rest)


class Covariance(NamedTuple):
    """A prior with covariance `root rootᵀ`. The root's derivatives hold while the rank stays."""

    matrix: Array
    root: Array
    inverse_root: Array  # on the range
    error_root: Array

    def gradient(self, offset: Array) -> tuple[Array, Array]:
        """Return `P offset` and `offsetᵀ P offset`, where P inverts the matrix on its range."""
        whitened = dot(self.inverse_root, offset)
        return dot(whitened, self.inverse_root), dot(whitened, whitened)


class PreparedModel(NamedTuple):
    """The noise and the prior without its `loc`, or harmless stand-ins if they are not valid."""

    noise: Array
    prior: Scales | Precision | Covariance
    valid: Array
    dtype: Any  # the caller's
    rounding: float  # the relative error that X's entries came with


def _precision(matrix: Array, spectrum: Spectrum) -> Precision:
    # The posterior magnifies the root's rounding by κ², so that is measured, with extra digits.
    given, root = lax.stop_gradient(matrix), spectrum.root
    size = power_of_two(jnp.sqrt(jnp.abs(jnp.diag(given))))[:, None]
    coarse, fine = split(root / size, 1.0)
    remainder = given / size / size.T - dot(coarse, coarse.T)
    remainder -= dot(coarse, fine.T) + dot(fine, (coarse + fine).T)
    inverse = pseudo_inverse(matrix)
    height = inverse.log_determinant / 2 - inverse.rank * LOG_ROOT_2PI
    remainder = with_derivative(remainder * size * size.T, matrix)
    return Precision(root, remainder, height, inverse.rank, spectrum.clear)


def _root_change(root: Array, arguments: tuple, tangents: tuple) -> Array:
    """Solve `B dB + dB B = dΣ`. Unlike the eigenvectors' derivative, it divides by no gap."""
    _, vectors, values = arguments
    gains = reciprocal(values[:, None] + values[None])

    def solve(_: object, side: Array) -> Array:
        return dot(vectors, dot(gains * dot(vectors.T, dot(side, vectors)), vectors.T))

    def multiply(change: Array) -> Array:
        return dot(root, change) + dot(change, root)

    return lax.custom_linear_solve(multiply, tangents[0], solve, symmetric=True)


# The symmetric root of a matrix, from the root's own eigensystem.
_symmetric_root = with_rule(
    lambda matrix, vectors, values: dot(vectors * values[None], vectors.T), _root_change
)


def _covariance(matrix: Array, spectrum: Spectrum) -> Covariance:
    """Use the symmetric root of the correlations, so that draws move smoothly with the matrix."""
    size = with_derivative(spectrum.scale, square_root(jnp.maximum(jnp.diag(matrix), 0)))[:, None]
    root = _symmetric_root(matrix / size / size.T, spectrum.vectors, jnp.sqrt(spectrum.positive))
    inverse_root = dot(spectrum.vectors, spectrum.whole_axes.T)
    root = jnp.where(spectrum.seen[:, None], size * root, 0)
    return Covariance(matrix, root, inverse_root, spectrum.error_root)


def model_stage(penalty: Penalty, options: Options, use: Callable, more: Any, floats: int) -> Stage:
    """Return the stage `use(the state so far, model, more)`. A shared matrix is prepared once."""
    penalty = decomposed(penalty, options)
    prepared, given = None, penalty.precision if penalty.cov is None else penalty.cov

    def prepare(_: None, arguments: tuple[Array, Spectrum]) -> Precision | Covariance:
        matrix = jnp.where(arguments[1].valid, widest(arguments[0], options.platform), 0)
        return (_precision if penalty.cov is None else _covariance)(matrix, arguments[1])

    def run(state: Any, arguments: tuple[Penalty, Any, Any]) -> Any:
        (penalty, prior, more), valid = arguments, arguments[0].valid()
        prior = prior or Scales(jnp.where(penalty.scales[0] >= 0, penalty.scales[0], 1))
        noise = jnp.where(is_noise(penalty.noise), penalty.noise, 1)
        model = PreparedModel(noise, prior, valid, options.dtype, options.X_rounding)
        return use(state, model, more)

    if given is not None:
        stage = Stage(prepare, (given, penalty.spectrum), 8 * given.shape[-1] ** 2)
        prepared = map_stages([stage], penalty.noise.ndim, options.chunking)
    return Stage(run, (penalty, prepared, more), floats)
