"""Let `jax.export` serialise a program that takes or returns jaxmap's objects."""

import json
from dataclasses import fields
from functools import partial
from typing import Any

import jax

from jaxmap._data.autocorrelation import Autocorrelation
from jaxmap._data.summary import Means, Sums
from jaxmap._model.model import Model, Noise
from jaxmap._posterior.design import Rows, Scatter
from jaxmap._posterior.estimate import ResidualSums
from jaxmap._posterior.memory import Choices, Memory
from jaxmap._posterior.noise import NoiseEstimate
from jaxmap._posterior.roots import CovarianceFactor, DenseRoot, WideRoot
from jaxmap._statistics.corrected import SandwichDesign
from jaxmap._statistics.nuisance import Nuisance, ThreePoints
from jaxmap._storage.records import KINDS

# The private parts of a `Posterior` and a `RowSummary`.
_PARTS = [Memory, ResidualSums, NoiseEstimate, Nuisance, Rows, Scatter, Model, Noise, Means, Sums]
_PARTS += [CovarianceFactor, DenseRoot, WideRoot, Autocorrelation, SandwichDesign, ThreePoints]


def _static_values(cls: Any, data: bytes) -> tuple:
    static = (one.type for one in fields(cls) if one.metadata.get("static"))
    return tuple(
        Choices(*value) if kind is Choices else tuple(value) if type(value) is list else value
        for kind, value in zip(static, json.loads(data), strict=True)
    )


def _register(cls: Any) -> None:
    name = f"jaxmap.{cls.__name__}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=partial(_static_values, cls),
        )


for _cls in [*(kind.cls for kind in KINDS.values()), *_PARTS]:
    _register(_cls)
