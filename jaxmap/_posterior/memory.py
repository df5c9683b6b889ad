"""What a posterior keeps beside its public fields, and how it makes its own copy of that."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap._data.problem import Options, Problem, Target
from jaxmap._model.model import Model
from jaxmap._posterior.design import KeptDesign, Rows, as_triangles, is_bulky, matrix_of
from jaxmap._posterior.estimate import ResidualSums, Uncertainty
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.roots import CovarianceFactor
from jaxmap._posterior.tasks import History, factorise
from jaxmap._runtime.sharding import chunking_for
from jaxmap._solvers.cascade import as_posed
from jaxmap._statistics.corrected import SandwichDesign
from jaxmap._statistics.nuisance import Nuisance, ThreePoints


class Choices(NamedTuple):
    """The choices that a posterior keeps for all that follows from it."""

    fit_intercept: bool
    chunk_size: int | None
    has_sandwich: bool = False
    from_floats: bool = False  # whether it is in float64, though some of its X came in float32

    def options(self, arguments: Any) -> Options:
        """The options for a call with these arrays."""
        chunking = chunking_for(arguments, self.chunk_size)
        return Options(chunking, self.fit_intercept, from_floats=self.from_floats)


class Memory(NamedTuple):
    """What a posterior holds beyond its public fields."""

    remainder: Array
    sums: ResidualSums
    noise: NoiseEstimate
    # The rest have batch axes of length 1 where datasets share them.
    std: Array  # at the given noise, or at 1
    factor: CovarianceFactor | None  # None if the factors would have taken too much memory
    design: KeptDesign
    model: Model  # its correlation is with the design
    nuisance: Nuisance | ThreePoints | None = None  # each dataset's, if ρ or τ was estimated
    sandwich: SandwichDesign | None = None


def own_copy(model: Model) -> Model:
    """An aligned model as a posterior keeps it, since the caller's arrays may change."""
    penalty, noise = model.prior._penalty(model.noise.scale), replace(model.noise, correlation=None)
    prior = replace(model.prior, scale=penalty.gaussian_scale)  # type: ignore[call-arg]
    return jax.tree.map(jnp.copy, Model(prior, model.likelihood, noise))


def own_design(options: Options, rows: Rows) -> KeptDesign:
    """Return a copy of the rows, or their triangles if those take less room."""
    return as_triangles(options, rows) if is_bulky(rows) else jax.tree.map(jnp.copy, rows)


def refactorised(options: Options, design: KeptDesign, model: Model) -> Uncertainty:
    """Factorise a posterior's design and model again."""
    penalty, target = model.prior._penalty(model.noise.scale), Target(None, None)  # type: ignore[arg-type]
    problem = Problem(matrix_of(design), None, penalty, target, extra=History(design=design))
    return factorise(as_posed, options, problem)
