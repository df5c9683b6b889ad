"""Results as named arrays."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap._model.fields import GROUPS, arguments_of
from jaxmap._model.results import Fit
from jaxmap._model.tuning_results import Tuned
from jaxmap._posterior.results import Posterior
from jaxmap._runtime.program import program

FEATURE, OTHER_FEATURE, GROUP, CONTRAST = "feature", "other feature", "group", "contrast"
TESTS = ("statistic", "p_value", "log_p_value")
_OF_A_FIT = ("intercept", "status", "num_steps", "optimality", "noise_scale")
_OF_A_POSTERIOR = (
    "intercept",
    "intercept_std",
    "status",
    "log_evidence",
    "noise_scale",
    "dof",
    "autocorrelation",
    "random_scale",
)
_OF_A_SEARCH = ("noise_scale", "score", "status", "at_edge")
_UNTUNED = ("loc", "lower", "upper", "total")


class Variable(NamedTuple):
    """A name, and what the axes after the batch's run over."""

    name: str
    axes: tuple[str, ...] = ()


STATUS, NUM_ROWS = Variable("status"), Variable("num_rows")
SCORES = Variable("rmse"), Variable("r2")
OF_AN_F_TEST = Variable("f_statistic"), Variable("f_p_value")


class Tests(NamedTuple):
    """The contrasts of a posterior's t tests, or None for each coefficient; and of any F test."""

    contrast: Any = None
    joint: Any = None
    alternative: str = "two-sided"


def _fields(result: Any, names: tuple[str, ...], *axes: str) -> dict[Variable, Array]:
    return {Variable(name, axes): getattr(result, name) for name in names}


def of_result(
    result: Fit | Posterior | Tuned, tests: Tests | None = None
) -> OrderedDict[Variable, Array]:
    """A result's variables, in an order that a `jit` keeps."""
    if isinstance(result, Posterior):
        return OrderedDict(_of_posterior(result, tests or Tests()))
    return OrderedDict(_of_fit(result) if isinstance(result, Fit) else _of_tuned(result))


def _of_fit(fit: Fit) -> dict[Variable, Array]:
    """The variables that report a fit."""
    return _fields(fit, ("coef",), FEATURE) | _fields(fit, _OF_A_FIT)


def _of_posterior(belief: Posterior, tests: Tests) -> dict[Variable, Array]:
    """The variables that report a posterior and its tests."""
    found = _fields(belief, ("mean", "std"), FEATURE) | _fields(belief, _OF_A_POSTERIOR)
    if tests.joint is not None:
        joint = belief.f_test(tests.joint)
        found |= zip(OF_AN_F_TEST, (joint.statistic, joint.p_value), strict=True)
    test = belief.t_test(tests.contrast, alternative=tests.alternative)
    if tests.contrast is None:
        return found | _fields(test, TESTS, FEATURE)
    axes = (CONTRAST,) * (test.effect.ndim - belief.status.ndim)
    effects = {Variable("effect", axes): test.effect, Variable("effect_std", axes): test.std}
    return found | effects | _fields(test, TESTS, *axes)


@program()
def _of_tuned(tuned: Tuned) -> OrderedDict[Variable, Array]:
    """The variables that report a search, its fit, and its prior's scale or matrix."""
    found = _fields(tuned.fit, ("coef",), FEATURE) | _fields(tuned.fit, ("intercept",))
    for name, values, own, *_ in arguments_of(tuned.prior._without_noise()[0]).values():
        if name in _UNTUNED:
            continue
        if len(own) == 2:
            found[Variable(name, (FEATURE, OTHER_FEATURE))] = values
            continue
        values = jnp.atleast_1d(jnp.asarray(values, tuned.score.dtype))
        values = jnp.broadcast_to(values, (*tuned.status.shape, values.shape[-1]))
        axes = () if values.shape[-1] == 1 else (GROUP if own == (GROUPS,) else FEATURE,)
        found[Variable(name, axes)] = values if axes else values[..., 0]
    return OrderedDict(found | _fields(tuned, _OF_A_SEARCH))
