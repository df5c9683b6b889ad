"""q-values, frames and summaries."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import false_discovery_control

import jaxmap as jm

FLAT, LEVEL, rng = jm.Gaussian(scale=np.inf), {"fit_intercept": True}, np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(20, 3)), columns=["age", "dose", "sex"])
GENES = pd.Index([f"g{k}" for k in range(30)], name="gene")
Y = pd.DataFrame(np.c_[:30] / 30 * X["dose"].to_numpy() + rng.normal(size=(30, 20)), GENES)


@pytest.mark.filterwarnings("ignore::jaxmap.ConvergenceWarning")
def test_q_values_are_scipys_for_each_contrast(dtype):
    y = dtype(np.r_[Y, Y[:5], np.full((1, 20), np.nan)]).reshape(6, 6, 20)
    belief = jm.posterior(dtype(X), y, FLAT)
    for test in belief.t_test(), belief.t_test([0, 1, 0]), belief.f_test(np.eye(3)):
        p, q = (np.reshape(x, (36, -1)) for x in (test.p_value, test.q_value))
        assert np.isnan(q[-1]).all()
        assert_allclose(q[:-1], false_discovery_control(p[:-1], axis=0), 1e-5)
        assert_allclose(jax.jit(lambda x: x.q_value)(test), test.q_value, 1e-5)
        assert_array_equal(pickle.loads(pickle.dumps(test)).q_value, test.q_value)
    one = jm.posterior(dtype(X), y[0, 0], FLAT).t_test()
    assert_allclose(one.q_value, one.p_value, 1e-6)
    assert jm.posterior(dtype(X), y[:0], FLAT).t_test().q_value.shape == (0, 6, 3)


def test_q_values_span_the_devices_of_a_sharded_batch():
    y = np.float32(Y[:28])
    wanted = jm.posterior(np.float32(X), y, FLAT).t_test().q_value
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        with jax.set_mesh(jax.make_mesh((4,), ("batch",), (kind,))):
            belief = jm.posterior(np.float32(X), jax.device_put(y, jax.P("batch")), FLAT)
            assert_allclose(belief.t_test().q_value, wanted, 1e-4)


def test_frames_have_a_labelled_row_for_each_dataset_and_contrast():
    belief = jm.posterior(X, Y, FLAT, **LEVEL)
    exact = sm.OLS(Y.loc["g7"].to_numpy(), sm.add_constant(X)).fit()
    frame = belief.to_frame()
    assert frame.index.names == ["gene", "feature"] and len(frame) == 90
    wanted = np.c_[exact.params, exact.bse, exact.pvalues][1:]
    assert_allclose(frame.loc["g7"][["mean", "std", "p_value"]], wanted)
    assert_array_equal(belief.t_test().to_frame()["q_value"], frame["q_value"])
    fit = jm.fit(X, Y, FLAT, **LEVEL).to_frame()
    assert_allclose(fit.loc[("g7", "dose"), ["intercept", "coef"]], exact.params.iloc[[0, 2]])

    named = belief.t_test(["dose", {"age": 2, "sex": -1}]).to_frame()
    assert named.loc["g7"].index.tolist() == ["dose", "2*age - sex"]
    assert_allclose(named["p_value"]["g7", "dose"], exact.pvalues["dose"])
    for test in belief.t_test("dose"), jm.ratio_test(X, Y, FLAT, "dose", **LEVEL):
        assert test.to_frame().index.equals(GENES)
        assert_allclose(test.to_frame()["p_value"]["g7"], exact.pvalues["dose"])
    counts = jm.ratio_test(X, Y.abs(), FLAT, ["age", "dose"], likelihood=jm.Poisson())
    assert counts.to_frame().index.equals(GENES)


def test_frames_of_cubes_of_plain_arrays_and_of_one_dataset():
    cube = xr.DataArray(
        Y.to_numpy().reshape(5, 6, 20), {"lat": np.r_[10:15]}, ["lat", "lon", "row"]
    )
    frame = jm.posterior(X, cube, FLAT).t_test().to_frame()
    plain = jm.posterior(X.to_numpy(), cube.to_numpy(), FLAT).t_test().to_frame()
    assert frame.index[-1] == (14, 5, "sex") and plain.index[-1] == (4, 5, 2)
    assert frame.index.names[0] == "lat"
    assert_array_equal(frame, plain)
    one = jm.posterior(X, Y.iloc[0], FLAT)
    assert one.to_frame().index.tolist() == list(X) and len(one.t_test("age").to_frame()) == 1


def test_the_summary_of_one_dataset_lists_its_coefficients():
    y = Y.iloc[-1]
    exact = sm.OLS(y, X.assign(intercept=1)).fit()
    rows = [line.split() for line in jm.posterior(X, y, FLAT, **LEVEL).summary().splitlines()[-4:]]
    assert [row[0] for row in rows] == list(exact.params.index)
    wanted = np.c_[exact.params, exact.bse, exact.tvalues, [16] * 4, exact.pvalues]
    assert_allclose(np.array(rows)[:, 1:].astype(float), wanted, 1e-3)
    assert f"{exact.params['dose']:.4g}" in jm.fit(X, y, FLAT, **LEVEL).summary()
    assert "dose" not in jm.posterior(X, Y, FLAT).summary()
    wide = jm.posterior(rng.normal(size=(20, 500)), y, jm.Gaussian()).summary()
    assert wide.endswith("450 more are in to_frame().")
