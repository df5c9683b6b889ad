"""With x64 off, float64 rows give results whose leaves are NumPy's float64, and hide nothing."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmap as jm

pytestmark = pytest.mark.filterwarnings("error")
FLAT, LEVEL, rng = jm.Gaussian(scale=np.inf), {"fit_intercept": True}, np.random.default_rng(0)
SECONDS, RISE = 1.7e9 + np.arange(60.0)[:, None], 0.3 * np.arange(60.0)
LINES = {
    "fit": lambda: jm.fit(SECONDS, RISE, FLAT, **LEVEL),
    "integers": lambda: jm.fit(SECONDS.astype(int), np.float32(RISE), FLAT, **LEVEL),
    "lasso": lambda: jm.path(SECONDS, RISE, jm.Laplace(), [1e6], **LEVEL),
    "tune": lambda: jm.tune(SECONDS, RISE, jm.Gaussian(), **LEVEL).fit,
    "window": lambda: jm.rolling(SECONDS, RISE, FLAT, 60, min_rows=60, **LEVEL),
    "stream": lambda: next(iter(jm.fit_stream(SECONDS, RISE[None], FLAT, **LEVEL)))[1],
    "batches": lambda: next(iter(jm.fit_batches([{"y": [RISE]}], FLAT, X=SECONDS, **LEVEL)))[1],
    "summary": lambda: (
        jm.summarize(SECONDS[:9], RISE[:9])
        .merge(jm.summarize(SECONDS[9:], RISE[9:]))
        .fit(FLAT, **LEVEL)
    ),
}


def test_a_year_and_its_square_have_right_tests_and_predictions():
    year = 2020 + np.arange(0, 365, 8) / 365.25
    design, y = np.c_[year, year**2], 5000 - 3000 * (year - 2020.5) ** 2 + rng.normal(size=46)
    exact, cov = np.polyfit(year - 2020, y, 2, cov=True)
    belief = jm.posterior(design[:9], y[:9], FLAT, **LEVEL).update(design[9:], y[9:])
    assert belief.mean.dtype == np.float64
    assert_allclose(belief.t_test([0, 1]).statistic, exact[0] / cov[0, 0] ** 0.5, 1e-4)
    assert_allclose(belief.predictive(design)[0], np.polyval(exact, year - 2020), 1e-6)
    assert_allclose(
        belief.score(design, y), 1 - np.var(y - np.polyval(exact, year - 2020)) / y.var()
    )


def test_long_doubles_are_fitted_as_doubles():
    times = 1.7e9 + np.arange(9, dtype=np.longdouble)
    assert_allclose(jm.fit(times[:, None], 2 * times, FLAT, **LEVEL).coef, [2], 1e-6)


@pytest.mark.parametrize("name", LINES)
def test_every_copy_of_a_result_has_all_its_digits(name, tmp_path):
    jm.save(tmp_path / "line", line := LINES[name]())
    pickled, rebuilt = pickle.dumps(line), jax.tree.map(lambda x: x, line)
    copies = [
        line,
        rebuilt,
        jax.device_get(line),
        jm.load(tmp_path / "line"),
        pickle.loads(pickled),
    ]
    for copy in copies:
        fit = getattr(copy, "fit", copy)
        assert isinstance(fit.coef, np.ndarray) and fit.coef.dtype == np.float64
        assert_allclose((fit.coef @ SECONDS[-1] + fit.intercept).ravel()[-1], 17.7, 1e-5)
        assert_allclose(copy.predict(SECONDS[-1:]).ravel()[-1], 17.7, 1e-5)
    with jax.enable_x64(True):
        assert_allclose(pickle.loads(pickled).predict(SECONDS[-1:]).ravel()[-1], 17.7, 1e-5)


def test_a_stream_writes_all_its_digits():
    coef, level, status = np.empty((1, 1)), np.empty(1), np.empty(1, int)
    jm.fit_stream(SECONDS, RISE[None], FLAT, **LEVEL).write_into(coef, status, intercept=level)
    assert_allclose(SECONDS @ coef[0] + level, RISE, atol=1e-5)


def test_answers_and_p_values_beyond_float32():
    sizes = np.array([1, 1e50, 1e-50])
    assert_allclose(jm.fit(np.ones((2, 1)), np.outer(sizes, [1, 1]), FLAT).coef[:, 0], sizes)
    x = rng.normal(size=60)
    y = x + 0.01 * rng.normal(size=60)
    belief = jm.posterior(x[:, None], y, FLAT, noise_scale=jm.UnknownNoise(), **LEVEL)
    wanted = stats.linregress(x, y).pvalue
    assert 0 < wanted < 1e-80
    assert_allclose(belief.t_test().p_value, wanted, 1e-6)


def test_float64_rows_widen_a_float32_state():
    none = np.zeros((0, 1), "f4"), np.zeros(0, "f4")
    belief = jm.posterior(*none, jm.Gaussian(scale=1e4), **LEVEL).update(SECONDS, RISE)
    assert_allclose(belief.predictive(SECONDS)[0], RISE, atol=1e-4)
    parts = jm.summarize(*none), jax.device_get(jm.summarize(SECONDS, RISE))
    for first, second in parts, parts[::-1]:
        assert_allclose(first.merge(second).fit(FLAT, **LEVEL).predict(SECONDS), RISE, atol=1e-4)


def test_a_float64_summary_keeps_its_digits_through_jit_and_scan():
    parts = [jm.summarize(SECONDS[k::2], RISE[k::2]) for k in (0, 1)]
    stacked = jax.tree.map(lambda x: x[None], parts[1])
    scanned = jax.lax.scan(lambda a, b: (a.merge(b), None), parts[0], stacked)[0]
    for merged in jax.jit(jm.RowSummary.merge)(*parts), scanned:
        assert merged.total_weight == 60
        assert_allclose(merged.fit(FLAT, **LEVEL).coef, 0.3, 1e-5)


def test_a_float64_posterior_serves_under_jit():
    X, y, key = rng.normal(size=(20, 2)), rng.normal(size=20), jax.random.key(0)
    belief = jm.posterior(np.float32(X), y, FLAT, noise_scale=jm.UnknownNoise(), **LEVEL)
    draws = jax.jit(lambda belief: belief.sample(key, 5))(belief)
    assert_allclose(belief.sample(key, 5), draws, 1e-4, 1e-6)
    rows = jnp.asarray(X)[:, None], jnp.asarray(y)[:, None]
    last = jax.lax.scan(lambda old, row: (old.update(*row), None), belief.online(), rows)[0]
    assert_array_equal(last.num_rows, 40)
    assert_allclose(last.mean, np.linalg.lstsq(np.c_[X, np.ones(20)], y)[0][:2], 1e-4)
