"""The containers and dtypes that are accepted, and the errors for those that are not."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from calls import one_warning
from cases import Case
from reference import assert_right
from scipy import sparse

import jaxmap as jm

# Zeros, ones and small whole numbers, which every dtype holds exactly.
X = np.random.default_rng(0).integers(0, 2, (12, 3)).astype(np.float32)
y = X @ np.float32([4, -3, 0]) + np.resize(np.float32([0, 1, -1]), 12)

CONTAINERS = {
    "list": lambda array: array.tolist(),
    "integer": lambda array: array.astype(np.int64),
    "float64": lambda array: array.astype(np.float64),
    "pandas": lambda array: pd.DataFrame(array) if array.ndim == 2 else pd.Series(array),
    "nullable": lambda array: CONTAINERS["pandas"](array).convert_dtypes(),
    "polars": lambda array: pl.DataFrame(array) if array.ndim == 2 else pl.Series(array),
    "big-endian": lambda array: array.astype(">f4"),
    "fortran": np.asfortranarray,
    "nothing masked": np.ma.masked_invalid,
    "jax": jnp.asarray,
    "float16": lambda array: array.astype(np.float16),
    "bfloat16": lambda array: jnp.asarray(array, jnp.bfloat16),
}


def assert_same_as_floats(X_given, y_given, kind="gaussian", dtype=np.float32):
    fit = jm.fit(X_given, y_given, {"gaussian": jm.Gaussian, "laplace": jm.Laplace}[kind]())
    assert fit.coef.dtype == dtype
    assert_right(Case(kind, X, y, scale=1.0, fit_intercept=False), fit)


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_and_dtypes_fit_like_float_arrays(container, kind):
    dtype = np.float64 if container in ("list", "integer", "float64", "nullable") else np.float32
    assert_same_as_floats(CONTAINERS[container](X), CONTAINERS[container](y), kind, dtype)


def test_boolean_designs_and_tables_of_mixed_types():
    assert_same_as_floats(X.astype(bool), y)
    assert_same_as_floats(pd.DataFrame(X).astype({0: bool, 1: int}), y, dtype=np.float64)


def test_a_missing_value_in_an_absent_row_is_as_good_as_nan():
    for table in (pd.DataFrame(X).convert_dtypes(), pl.DataFrame(X, schema=list("abc"))):
        if isinstance(table, pd.DataFrame):
            table.iloc[3, 1] = pd.NA
        else:
            table[3, "b"] = None
        weights = np.arange(12) != 3
        fit = jm.fit(table, y, jm.Gaussian(), sample_weight=weights)
        assert_right(Case("gaussian", X, y, weights, scale=1.0, fit_intercept=False), fit)


DAYS = np.arange(12).astype("m8[D]")


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"a": X[:, 0], "odd": pd.Categorical(np.arange(12) % 3)}),
        pl.DataFrame({"a": X[:, 0], "odd": np.datetime64("2020-01-01") + DAYS}),
    ],
    ids=["numbered categories", "Polars dates"],
)
def test_a_column_that_only_looks_like_numbers_is_named(table):
    with pytest.warns(UserWarning, match="Column 'odd' of X has dtype"):
        jm.fit(table, y, jm.Gaussian())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("column 0, 1, 2 of X", {"X": X * np.float32(1e-42)}),
        ("column 1 of X", {"X": np.broadcast_to(X * np.float32([1, 1e-39, 1]), (2000, 12, 3))}),
        ("y", {"y": y * np.float32(1e-39)}),
        ("sample_weight", {"sample_weight": np.full(12, 1e-40, np.float32)}),
    ],
)
def test_values_too_small_for_float32_give_a_warning(name, arguments):
    with one_warning(jm.PrecisionWarning, f"lost {name},"):
        jm.fit(**{"X": X, "y": y, "prior": jm.Gaussian()} | arguments)


def test_the_data_alone_decide_the_dtype(x64):
    prior = jm.Gaussian(np.zeros(3), np.ones(3))
    fit = jm.fit(X, y, prior, noise_scale=np.float64(1), sample_weight=np.ones(12))
    assert fit.coef.dtype == fit.intercept.dtype == np.float32
    assert_same_as_floats(X, y.astype(np.float64), dtype=np.float64)


@pytest.mark.parametrize("prior", [jm.Gaussian(), jm.Laplace()], ids=["gaussian", "laplace"])
def test_a_column_lost_to_float32_gives_a_warning(prior):
    columns = np.random.default_rng(1).normal(size=(12, 3))
    traced = jax.jit(lambda y: jm.fit(columns, y, prior))
    with warnings.catch_warnings():
        warnings.simplefilter("error", jm.PrecisionWarning)
        jax.eval_shape(traced, y)
    columns[:, 1] = 1.7e9 + np.linspace(0, 60, 12)
    with pytest.warns(jm.PrecisionWarning, match="column 1.*jax_enable_x64"):
        jax.eval_shape(traced, y[None])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"X": np.ma.masked_equal(X, 1)}, "sample_weight"),
        ({"y": np.ma.masked_less(y, 0)}, "sample_weight"),
        ({"X": sparse.csr_matrix(X)}, "sparse"),
        ({"X": sparse.csr_array(X)}, "sparse"),
        ({"X": X + 1j}, "complex"),
        ({"y": y + 1j}, "complex"),
        ({"X": X.astype(str)}, "string"),
        ({"X": pd.DataFrame(X).astype({0: str})}, "string"),
        ({"X": DAYS[:, None]}, "divide a duration"),
        ({"X": pd.DataFrame({"a": X[:, 0], "wait": DAYS})}, "Column 'wait'"),
        ({"prior": "laplace"}, "prior"),
        ({"prior": jm.Laplace}, "prior"),
    ],
)
def test_wrong_types_name_their_cause(changes, cause):
    with pytest.raises(TypeError, match=cause):
        jm.fit(**{"X": X, "y": y, "prior": jm.Gaussian()} | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y": y[:, None]}, ["(12, 3)", "(12, 1)", "y[..., 0]"]),
        ({"y": np.ones((12, 5))}, ["(12, 3)", "(12, 5)", "y.T"]),
        ({"y": y[:1]}, ["(12, 3)", "(1,)"]),
        ({"X": X.T}, ["(3, 12)", "(12,)", "X.T"]),
        ({"X": X[:, 0]}, ["(12,)", "X[:, None]"]),
        ({"y": np.ones((5, 12)), "prior": jm.Laplace(0, np.ones(5))}, ["(5,)", "scale[:, None]"]),
        ({"y": np.ones((5, 12)), "prior": jm.Gaussian(0, np.ones(5))}, ["(5,)", "scale[:, None]"]),
        ({"prior": jm.Gaussian(cov=np.eye(4))}, ["cov", "(4, 4)", "3, 3"]),
        ({"sample_weight": np.ones(11)}, ["sample_weight", "(11,)", "12"]),
        ({"y": np.ones((5, 12)), "noise_scale": np.ones(12)}, ["(5,)", "(12,)", "sample_weight"]),
        ({"X": np.ones((4, 12, 3)), "y": np.ones((5, 12))}, ["(4,)", "(5,)", "broadcast"]),
        ({"prior": jm.Laplace(), "init": np.ones(4)}, ["init", "(4,)"]),
        ({"method": "newton"}, ["newton", "qr"]),
        ({"prior": jm.Laplace(), "method": "solve"}, ["solve", "fista"]),
        ({"chunk_size": 0}, ["chunk_size"]),
    ],
)
def test_wrong_shapes_and_options_say_what_came_and_what_to_do(changes, words):
    with pytest.raises(ValueError) as error:
        jm.fit(**{"X": X, "y": y, "prior": jm.Gaussian()} | changes)
    assert [word for word in words if word not in str(error.value)] == []
