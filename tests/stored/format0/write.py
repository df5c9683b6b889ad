"""Write the pickles of format 0. Run it with the release 76a4d32 on the path, never a later one."""

import pickle
from pathlib import Path

import jax
import numpy as np

import jaxmap as jm
from jaxmap.estimators import GaussianRegressor, LaplaceRegressor

rng = np.random.default_rng(0)
X, y = np.float32(rng.normal(size=(12, 3))), np.float32(rng.normal(size=(2, 12)))
y += 2 * X[:, 0]
X_wide = np.float32(rng.normal(size=(2, 9)))
matrix = np.float32([[2, 1, 0], [1, 2, 0], [0, 0, 1]])
priors = {
    "gaussian": jm.Gaussian(0.1, np.float32([1, 2, 3])),
    "cov": jm.Gaussian(cov=matrix),
    "precision": jm.Gaussian(precision=matrix),
    "laplace": jm.Laplace(scale=0.5, positive=True),
    "elastic": jm.ElasticNet(0.0, 0.5, 2.0),
}
objects = {f"prior_{name}": prior for name, prior in priors.items()}
for name in ("gaussian", "cov", "precision"):
    objects[f"posterior_{name}"] = jm.posterior(X, y, priors[name], fit_intercept=True)
objects |= {
    "posterior_wide": jm.posterior(X_wide, y[:, :2], jm.Gaussian()),
    "posterior_online": objects["posterior_gaussian"].online(),
    "fit": jm.fit(X, y, priors["laplace"], fit_intercept=True),
    "path": jm.path(X, y, priors["elastic"], [0.1, 1.0]),
    "tuned_gaussian": jm.tune(X, y, jm.Gaussian()),
    "tuned_laplace": jm.tune(X, y, jm.Laplace(), folds=3),
    "summary": jm.summarize(X, y),
    "padded": jm.pad_datasets(X, y[0], groups=np.arange(12) % 5),
    "status": jm.Status.ILL_CONDITIONED,
    "regressor_gaussian": GaussianRegressor(tune="evidence").fit(X, y.T),
    "regressor_float64": GaussianRegressor().fit(np.float64(X), np.float64(y.T)),
    "regressor_laplace": LaplaceRegressor(0.5).fit(X, y.T),
}
with jax.enable_x64(True):
    objects["summary_float64"] = jm.summarize(np.float64(X), np.float64(y))
    folder = Path(__file__).parent
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
np.savez(folder / "inputs.npz", X=X, y=y, X_wide=X_wide, matrix=matrix)
