"""What meets other tools: the solvers for benchopt, the peers in R, and the translations."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

import jaxmap as jm
from benchmarks.harness import Options, measure, r_solver

ROOT = Path(__file__).parents[1]
needs_r = pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")

OBJECTIVE = """
import numpy as np
from benchopt import BaseObjective
from sklearn.linear_model import Lasso, Ridge

class Objective(BaseObjective):
    name = "Distance from scikit-learn"
    parameters = {"fit_intercept": [False, True]}

    def set_data(self, X, y):
        self.X, self.y = X, y

    def get_objective(self):
        return dict(X=self.X, y=self.y, lmbd=8.0, fit_intercept=self.fit_intercept)

    def get_one_result(self):
        return dict(beta=np.zeros(6 + self.fit_intercept))

    def evaluate_result(self, beta):
        peer = %s.set_params(fit_intercept=self.fit_intercept).fit(self.X, self.y)
        expected = np.append(peer.coef_, [peer.intercept_] * self.fit_intercept)
        return dict(value=np.abs(beta - expected).max())
"""
DATASET = """
import numpy as np
from benchopt import BaseDataset

class Dataset(BaseDataset):
    name = "Simulated"

    def get_data(self):
        X = np.random.default_rng(0).normal(size=(40, 7))
        return dict(X=X[:, 1:], y=X[:, :3].sum(1) + 2)
"""


@pytest.mark.parametrize(
    ("kind", "peer"), [("lasso", "Lasso(8 / 40, tol=1e-13)"), ("ridge", "Ridge(8)")]
)
def test_benchopt_runs_the_solver(kind, peer, tmp_path):
    pytest.importorskip("benchopt")
    for name in ("solvers", "datasets"):
        (tmp_path / name).mkdir()
    shutil.copy(ROOT / f"benchmarks/benchopt_solvers/jaxmap_{kind}.py", tmp_path / "solvers")
    (tmp_path / "objective.py").write_text(OBJECTIVE % peer)
    (tmp_path / "datasets/simulated.py").write_text(DATASET)
    program = "from benchopt.cli import benchopt; benchopt()"
    command = [sys.executable, "-c", program, "run", tmp_path, "-s", "jaxmap", "--no-plot"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)})
    errors = pd.read_parquet(next(tmp_path.glob("outputs/*.parquet"))).objective_value
    assert len(errors) == 2 and errors.max() < 1e-9


FLAT = jm.Gaussian(scale=np.inf)
# jaxopt's operator and its argument; the manual's prior for `minimize`; and that for `fit`.
FROM_JAXOPT = [
    ("prox_lasso", 0.3, jm.Laplace(scale=1 / 0.3), jm.Laplace(scale=1 / (40 * 0.3))),
    ("prox_non_negative_lasso", 0.3, jm.Laplace(scale=1 / 0.3, positive=True), None),
    ("prox_ridge", 0.3, jm.Gaussian(scale=0.3**-0.5), jm.Gaussian(scale=(40 * 0.3) ** -0.5)),
    ("projection_box", (-0.5, 0.25), jm.Bounded(FLAT, -0.5, 0.25), None),
    ("projection_simplex", 1.0, jm.Bounded(FLAT, lower=0, total=1), None),
]


@pytest.mark.filterwarnings("ignore:JAXopt is no longer:DeprecationWarning")
@pytest.mark.parametrize("case", FROM_JAXOPT, ids=lambda case: case[0])
def test_the_manuals_priors_give_jaxopts_answers(case):
    jaxopt = pytest.importorskip("jaxopt")
    name, argument, prior, prior_of_fit = case
    X = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
    data, init = (X, X @ np.float32([1, -1, 0.5, 0, 0])), np.zeros(5, np.float32)
    loss = jaxopt.objective.least_squares
    module = name.split("_")[0]
    solver = jaxopt.ProximalGradient if module == "prox" else jaxopt.ProjectedGradient
    operator = getattr(import_module(f"jaxopt.{module}"), name)
    theirs = solver(loss, operator, tol=1e-6).run(init, argument, data).params
    ours = jm.minimize(lambda w: loss(w, data), init, prior)
    assert ours.converged
    np.testing.assert_allclose(ours.params, theirs, atol=1e-3)
    if prior_of_fit is not None:
        np.testing.assert_allclose(jm.fit(*data, prior_of_fit).coef, theirs, atol=1e-3)


def in_r(call):
    try:
        return call()
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")


@needs_r
@pytest.mark.parametrize("is_lasso", [True, False], ids=["lasso", "ridge"])
def test_a_scale_for_each_feature_gives_glmnets_standardised_fit(is_lasso):
    data = load_wine().data
    (n, _), X, y, penalty = data.shape, data[:, 1:], data[:, 0], 0.05
    code = f"as.vector(coef(glmnet(X, y, alpha={is_lasso:d}, lambda={penalty}, thresh=1e-20)))[-1]"
    theirs = in_r(lambda: r_solver("glmnet", code).solve(X=X, y=y).result)
    prior = jm.Gaussian(scale=(y.std() / (n * penalty)) ** 0.5 / X.std(0))
    prior = jm.Laplace(scale=1 / (n * penalty * X.std(0))) if is_lasso else prior
    np.testing.assert_allclose(jm.fit(X, y, prior, fit_intercept=True).coef, theirs, atol=1e-7)


@needs_r
@pytest.mark.parametrize(
    ("suite", "name", "package"),
    [
        ("inference", "counts", "edgeR"),
        ("inference", "subjects", "lmerTest"),
        ("likelihoods", "genes", "edgeR"),
        ("likelihoods", "trials", "glmnet"),
        ("voxels", "white", "limma"),
        ("tuning", "tune-cv", "glmnet"),
        ("tuning", "tune-logistic", "glmnet"),
        ("tuning", "lasso-path", "glmnet"),
        ("tuning", "logistic-path", "glmnet"),
    ],
)
def test_each_peer_in_r_gives_a_right_answer(suite, name, package):
    in_r(lambda: r_solver(package, "1").solve())
    job = import_module(f"benchmarks.suites.{suite}").JOBS[name](tiny=True)
    job = replace(job, peers=[peer for peer in job.peers if peer.name == package])
    outcomes = [x.outcome for x in measure(job, Options(tiny=True, fresh=False)).results]
    assert len(outcomes) > 1 and set(outcomes) == {"right"}
