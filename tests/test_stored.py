"""What users pickled with a released jaxmap opens whole, and can be used."""

import pickle
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import Case
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_right

import jaxmap as jm

FOLDER = Path(__file__).parent / "stored" / "format0"
X, y, X_wide, MATRIX = np.load(FOLDER / "inputs.npz").values()
CASES = {
    "gaussian": Case("gaussian", X, y, loc=0.1, scale=np.float32([1, 2, 3])),
    "cov": Case("cov", X, y, matrix=MATRIX),
    "precision": Case("precision", X, y, matrix=MATRIX),
    "laplace": Case("positive", X, y, scale=0.5),
    "elastic": Case("elastic", X, y, scale=0.5, gaussian_scale=2.0),
}
PRECISIONS = {
    "gaussian": np.diag([1, 1 / 4, 1 / 9]),
    "cov": np.linalg.inv(MATRIX),
    "precision": MATRIX,
}


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def covariance(rows, precision):
    centred = rows - rows.mean(0)
    return np.linalg.inv(centred.T @ centred + precision)


@pytest.mark.parametrize("name", CASES)
def test_priors(name):
    assert_right(CASES[name], jm.fit(X, y, stored(f"prior_{name}"), fit_intercept=True))


def test_a_fit_a_path_and_a_status():
    fit, path = stored("fit"), stored("path")
    assert_right(CASES["laplace"], fit)
    assert_allclose(fit.predict(X), fit.coef @ X.T + fit.intercept[:, None], atol=1e-5)
    along = CASES["elastic"].but(y=y[:, None], scale=np.float32([[0.05], [0.5]]))
    assert_right(along.but(fit_intercept=False), path.fit)
    assert_allclose(path.scales, [[0.1, 1.0]] * 2)
    assert "All 4 converged" in path.summary()
    assert stored("status") is jm.Status.ILL_CONDITIONED


@pytest.mark.parametrize("name", [*PRECISIONS, "online"])
def test_posteriors_answer_and_take_more_rows(name):
    belief = stored(f"posterior_{name}")
    name = name.replace("online", "gaussian")
    assert_allclose(belief.cov[0], covariance(X, PRECISIONS[name]), rtol=1e-3, atol=1e-6)
    assert np.isfinite(belief.log_evidence).all()
    assert belief.sample(jax.random.key(0)).shape == (2, 3)
    updated = belief.update(X, y)
    twice = CASES[name].but(sample_weight=np.full(len(X), 2.0))
    assert_right(twice, jm.Fit(updated.mean, updated.intercept, updated.status, None, None))
    variances = np.diag(covariance(np.vstack([X, X]), PRECISIONS[name]))
    assert_allclose(updated.std[0] ** 2, variances, rtol=1e-3)


def test_a_wide_posterior():
    belief, cov = stored("posterior_wide"), np.linalg.inv(X_wide.T @ X_wide + np.eye(9))
    assert_allclose(belief.mean, y[:, :2] @ X_wide @ cov, atol=1e-5)
    assert_allclose(belief.std[0] ** 2, np.diag(cov), rtol=1e-3)


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_tuned_results(kind):
    tuned = stored(f"tuned_{kind}")
    model = {"noise_scale": np.asarray(tuned.noise_scale), "scale": np.asarray(tuned.prior.scale)}
    case = Case(kind, X, y, fit_intercept=False, **model)
    assert_right(case, tuned.fit)
    assert_right(case, jm.fit(X, y, tuned.prior, noise_scale=tuned.noise_scale))
    assert tuned.converged.all() and np.isfinite(tuned.score).all()


def test_summaries_merge_and_fit(dtype):
    summary = stored("summary" if dtype == np.float32 else "summary_float64")
    merged = summary.merge(jm.summarize(dtype(X), dtype(y)))
    assert_array_equal(merged.total_weight, [24, 24])
    case = Case("gaussian", X, y, np.full(len(X), 2.0), scale=1.0)
    assert_right(case, merged.fit(jm.Gaussian(), fit_intercept=True))


@pytest.mark.parametrize("name", ["summary", "posterior_wide"])
def test_a_pickle_opens_before_jaxmap_is_imported(name):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    pickled = (FOLDER / f"{name}.pickle").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickled)
    assert printed.decode().strip() == repr(stored(name))


def test_padded_datasets():
    padded = stored("padded")
    assert_array_equal(padded.labels, np.arange(5))
    assert_array_equal(padded.X[0], X[::5])
    assert_array_equal(np.sum(padded.sample_weight, 1), [3, 3, 2, 2, 2])


@pytest.mark.parametrize("name", ["gaussian", "float64", "laplace"])
def test_estimators(name):
    model = stored(f"regressor_{name}")
    kind = "laplace" if name == "laplace" else "gaussian"
    case = Case(kind, X, y, noise_scale=model.noise_scale_, scale=model.scale_)
    assert_right(case, jm.Fit(model.coef_, model.intercept_, model.status_, None, None))
    assert_allclose(model.predict(X), X @ model.coef_.T + model.intercept_, atol=1e-5)
    if kind == "gaussian":
        assert (model.predict(X, return_std=True)[1] > model.noise_scale_).all()
    assert_allclose(model.coef_.copy(), model.fit(X, y.T).coef_, atol=1e-3)


def test_a_float64_summary_that_jax_would_round_needs_x64_to_open():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        stored("summary_float64")
    with jax.enable_x64(True):
        on_host = jax.device_get(stored("summary_float64"))
    assert_right(Case("gaussian", X, y, scale=1.0), on_host.fit(jm.Gaussian(), fit_intercept=True))


FORMAT2 = runpy.run_path(str(FOLDER.parent / "format2" / "write.py"))
FILES2 = [x for x in sorted(FORMAT2["FOLDER"].glob("*.[np][pi]*")) if x.stem != "answers"]


@pytest.mark.parametrize("path", FILES2, ids=lambda path: path.name)
def test_format_2_gives_the_answers_that_it_gave(path):
    name, wanted = path.stem, np.load(path.with_name("answers.npz"))
    with jax.enable_x64(name.startswith("x64") and path.suffix == ".pickle"):
        value = jm.load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
        if isinstance(value, jm.Tuned):  # its prior must carry the noise on its own
            value = replace(value, prior=jax.device_get(value.prior))
        found = FORMAT2["answers"](name, value)
    assert len(found) == sum(key.startswith(f"{name}.") for key in wanted)
    for k, answer in enumerate(found):
        assert_allclose(answer, wanted[f"{name}.{k}"], 1e-4, 1e-5)
        if name.startswith(("doubles", "x64")):
            assert answer.dtype != np.float32
