"""Write files and pickles of format 1, and what each answered. Run it with the release 1ca1f2c."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxmap as jm
from jaxmap.estimators import GaussianRegressor

FOLDER = Path(__file__).parent
X, y, *_ = np.load(FOLDER.parents[1] / "format0" / "inputs.npz").values()
TABLE = pd.DataFrame(X, columns=list("abc"))


def answers(value):
    """What a user can read from it."""
    if isinstance(value, jm.Posterior):
        names = "mean intercept status log_evidence std noise_scale dof num_rows autocorrelation"
        return [*(getattr(value, name) for name in names.split()), *value.predictive(X)]
    if isinstance(value, jm.RowSummary):
        belief = value.posterior(jm.Gaussian(), noise_scale=jm.UnknownNoise())
        return [value.total_weight, belief.mean, belief.std, belief.dof, belief.log_evidence]
    if isinstance(value, jm.Fit):
        return [value.coef, value.noise_scale, value.predict(X)]
    if isinstance(value, GaussianRegressor):
        return value.predict(TABLE, return_std=True)
    if isinstance(value, jm.Bounded | jm.GroupLaplace):
        return [value.prox(X, 0.5)]
    return jax.tree.leaves(value)


def examples():
    prior, noise = jm.Gaussian(0.1, np.float32([1, 2, 3])), jm.UnknownNoise(2.0, 3.0)
    counts, weights = np.round(np.abs(y)), np.linspace(1, 2, len(X))
    models = {
        "huber": (y, {"likelihood": jm.Huber(), "noise_scale": jm.UnknownNoise()}),
        "bernoulli": (y > 0, {"likelihood": jm.Bernoulli()}),
        "negative_binomial": (counts, {"likelihood": jm.NegativeBinomial(np.float32([0.1, 0.5]))}),
        "autocorrelation": (y, {"autocorrelation": "estimate", "noise_scale": noise}),
    }
    found = {
        f"posterior_{name}": jm.posterior(TABLE, target, prior, fit_intercept=True, **model)
        for name, (target, model) in models.items()
    }
    return found | {
        "fit_poisson": jm.fit(TABLE, counts, prior, likelihood=jm.Poisson()),
        "summary_weighted": jm.summarize(TABLE, y, sample_weight=weights),
        "significance": found["posterior_autocorrelation"].f_test(np.eye(3)[:2]),
        "bounded": jm.Bounded(jm.Laplace(scale=2.0, positive=True), upper=0.5, total=1.0),
        "group_laplace": jm.GroupLaplace(pd.Series([0, 1, 0], TABLE.columns), scale=[1.0, 2.0]),
        "unknown_noise": noise,
        "regressor": GaussianRegressor(tune="evidence").fit(TABLE, y.T),
    }


if __name__ == "__main__":
    expected = {}
    for name, value in examples().items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if name != "regressor":
            jm.save(FOLDER / f"{name}.npz", value)
        expected |= {f"{name}.{k}": x for k, x in enumerate(answers(value))}
    np.savez_compressed(FOLDER / "answers.npz", **expected)
