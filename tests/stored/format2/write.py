"""Write files and pickles of format 2, and what each answered. Run it with the release 80a4377."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxmap as jm
from jaxmap.estimators import GaussianRegressor

FOLDER = Path(__file__).parent
X, y, X_WIDE, MATRIX = np.load(FOLDER.parent / "format0" / "inputs.npz").values()
FLAT, LEVEL = jm.Gaussian(scale=np.inf), {"fit_intercept": True}
TABLE, COUNTS, GROUPS = pd.DataFrame(X, columns=list("abc")), np.round(abs(y)), np.arange(12) // 3
# Float32 cannot tell these timestamps apart, so a prediction needs every stored digit.
DATED = np.c_[1.7e9 + np.arange(12.0), X[:, 1:]]
RISING = y + np.arange(12.0)


def answers(name, value):
    """What a user can read from a stored object."""
    rows = DATED if name.startswith(("doubles", "x64")) else X_WIDE if "wide" in name else X
    if isinstance(value, jm.Posterior):
        names = "mean intercept status log_evidence std noise_scale dof num_rows random_scale"
        found = [getattr(value, name) for name in names.split()]
        return [*found, value.t_test().log_p_value, *value.predictive(rows)]
    if isinstance(value, jm.RowSummary):
        return [value.total_weight, *answers(name, value.posterior(FLAT, **LEVEL))]
    if isinstance(value, jm.Tuned):
        refit = jm.fit(rows, RISING if rows is DATED else y, value.prior, **LEVEL)
        found = value.noise_scale, value.score, value.status, value.at_edge, refit.coef
        return [*found, *answers(name, value.fit)]
    if isinstance(value, jm.Path):
        return [value.scales, value.fit.coef, value.predict(rows)]
    if isinstance(value, jm.Fit):
        return [value.coef, value.intercept, value.status, value.noise_scale, value.predict(rows)]
    if isinstance(value, GaussianRegressor):
        return value.predict(TABLE, return_std=True)
    return jax.tree.leaves(value)


def _in_float32():
    prior, effect = jm.Gaussian(0.1, np.float32([1, 2, 3])), jm.RandomEffect(groups=GROUPS)
    models = {
        "plain": {},
        "random_effect": {"random_effect": effect},
        "autocorrelation": {"autocorrelation": "estimate"},
        "sandwich": {"errors": jm.Sandwich(clusters=GROUPS)},
    }
    priors = {
        "gaussian": jm.Gaussian(cov=MATRIX),
        "laplace": jm.Laplace(),
        "elastic": jm.ElasticNet(positive=True),
        "groups": jm.GroupLaplace([0, 1, 0]),
        "bounded": jm.Bounded(jm.Laplace(), upper=0.5),
    }
    found = {
        f"posterior_{k}": jm.posterior(TABLE, y, prior, **LEVEL, **x) for k, x in models.items()
    }
    found |= {f"tuned_{k}": jm.tune(X, y, x, **LEVEL) for k, x in priors.items()}
    found |= {f"prior_{k}": x for k, x in priors.items()}
    return found | {
        "fit": jm.fit(TABLE, COUNTS, prior, likelihood=jm.Poisson()),
        "path": jm.path(X, y, jm.Laplace(), [0.1, 1.0]),
        "posterior_wide": jm.posterior(X_WIDE, y[:, :2], jm.Gaussian()),
        "summary": jm.summarize(TABLE, y, sample_weight=np.linspace(1, 2, 12)),
        "significance": found["posterior_plain"].f_test(np.eye(3)[:2]),
        "permutations": jm.permutation_test(jax.random.key(0), X, y, [1, 0, 0], draws=99),
        "dispersions": jm.NegativeBinomial(np.float32([0.1, 0.5]), np.float32([4, 5])),
        "random_effect": effect,
        "sandwich": jm.Sandwich(lags=2),
        "padded": jm.pad_datasets(X, y, groups=GROUPS % 3),
        "regressor": GaussianRegressor(tune="evidence").fit(TABLE, np.float64(y.T)),
    }


def _in_float64():
    return {
        "fit": jm.fit(DATED, RISING, FLAT, **LEVEL),
        "path": jm.path(DATED, RISING, jm.Laplace(), [0.1, 1.0], **LEVEL),
        "tuned": jm.tune(DATED, RISING, jm.Laplace(), folds=3, **LEVEL),
        "posterior": jm.posterior(DATED, RISING, FLAT, **LEVEL),
        "summary": jm.summarize(DATED, RISING),
        "streamed": next(iter(jm.fit_stream(DATED, RISING, FLAT, **LEVEL)))[1],
    }


def _write(examples):
    for name, value in examples.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if name != "regressor":
            jm.save(FOLDER / f"{name}.npz", value)
    found = ((name, answers(name, value)) for name, value in examples.items())
    return {f"{name}.{k}": np.asarray(x) for name, own in found for k, x in enumerate(own)}


if __name__ == "__main__":
    expected = _write(_in_float32() | {f"doubles_{k}": x for k, x in _in_float64().items()})
    with jax.enable_x64(True):
        expected |= _write({f"x64_{k}": x for k, x in _in_float64().items()})
    np.savez_compressed(FOLDER / "answers.npz", **expected)
