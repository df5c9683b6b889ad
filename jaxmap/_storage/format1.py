"""Bring the records of format 1, which nest as the private state then did, up to format 2."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap._data.problem import Options
from jaxmap._linalg.products import dot, row_dot
from jaxmap._model.status import is_valid
from jaxmap._posterior.estimate import ResidualSums
from jaxmap._posterior.memory import refactorised
from jaxmap._posterior.results import Posterior
from jaxmap._posterior.system import System, system_stages
from jaxmap._runtime.chunks import Stage
from jaxmap._runtime.program import program
from jaxmap._solvers.cascade import map_widely
from jaxmap._storage.format2 import is_array
from jaxmap._storage.records import Fields, Record, from_record, to_record
from jaxmap._storage.shapes import check

_KEPT_WHOLE = ("two floats", "Huber", "Bernoulli", "Poisson", "NegativeBinomial")


def upgraded(record: Any) -> Any:
    """Convert a record of format 1 to format 2."""
    if not isinstance(record, Record):
        return record
    if record.kind in ("Posterior", "RowSummary"):
        fields = _flattened(record.fields)
    else:
        fields = {name: upgraded(part) for name, part in record.fields.items()}
    return completed(record._replace(fields=fields))


def _flattened(fields: Fields, prefix: str = "") -> Fields:
    flat: Fields = {}
    for name, part in fields.items():
        if isinstance(part, Record) and part.kind not in _KEPT_WHOLE:
            is_wrapper = name in ("state", "options", "sums")
            flat |= _flattened(part.fields, "" if is_wrapper else f"{name}_")
        elif name != "unknown_noise":
            flat[prefix + name] = part
    return flat


def completed(record: Record) -> Record:
    """Fill in what formats 0 and 1 did not store."""
    fields = dict(record.fields)
    if record.kind == "Fit" and fields["noise_scale"] is None and is_array(fields["intercept"]):
        fields["noise_scale"] = unknown_like(fields["intercept"])
    if record.kind == "Tuned":
        fit = fields["fit"]
        if is_array(noise := fit.fields["noise_scale"]) and np.isnan(noise).all():
            fields["fit"] = fit._replace(fields=fit.fields | {"noise_scale": fields["noise_scale"]})
    if record.kind == "Posterior":
        fields.pop("std", None)
        fields |= dict.fromkeys(("shared_std", "mean_remainder"), fields["mean"])
        if is_array(fields["mean"]):
            fields = _with_factor(record._replace(fields=fields))
    return record._replace(fields=fields)


def unknown_like(array: Any) -> Any:
    """NaN, in an array of the same library, shape and dtype."""
    return (jnp if isinstance(array, jax.Array) else np).full_like(array, np.nan)


def _with_factor(record: Record) -> Fields:
    """Factorise a stored posterior, which then gives the digits that its mean was rounded by."""
    check(record)
    belief = from_record(record)
    with jax.enable_x64(belief.mean.dtype == np.float64):
        parts = refactorised(belief._options, belief._memory.design, belief._memory.model)
        remainder, sums = _unrounded(belief)
    found = {"std": parts.std, "factor": parts.factor, "remainder": remainder, "sums": sums}
    found = found if isinstance(belief.mean, jax.Array) else jax.device_get(found)
    return to_record(replace(belief, _memory=belief._memory._replace(**found))).fields


@program()
def _unrounded(stored: Posterior) -> tuple[Any, ResidualSums]:
    """Return the step from the stored mean to the exact one, and the residual's sums there."""
    belief, model = stored._belief, stored._memory.model
    if model.likelihood is not None:
        return jnp.zeros_like(stored.mean), belief.estimate.sums

    def moved(system: System, point: tuple[Any, ...]) -> tuple[Any, ResidualSums]:
        (level, slope, misfit), mean, loc, valid = point
        step = jnp.where(valid, system.newton(slope, mean - loc)[0], 0)
        rows = system.scatter.rows / system.model.noise
        there = slope - row_dot(dot(rows, step), rows)
        return step, ResidualSums(level, there, misfit.plus(-dot(step, slope + there)))

    def pipeline(tree: tuple[Any, ...], options: Options) -> list[Stage]:
        return [*system_stages(tree[0], tree[1], options), Stage(moved, tree[2], 0)]

    rank, sums = stored.status.ndim, belief.estimate.sums
    point = sums, belief.mean, model.prior.loc, is_valid(stored.status)
    shapes = jax.tree.map(lambda x: belief.blank(*x.shape[rank:]), (stored.mean, sums))
    tree = belief.design, belief.penalty, point
    return map_widely(pipeline, stored._options, tree, rank, shapes)
