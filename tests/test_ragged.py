"""Padding and bucketing keep every row with its dataset, and refuse what would exhaust memory."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import BATCH, N, P
from sklearn.linear_model import Ridge

import jaxmap as jm
from jaxmap._streaming.ragged import bucket_datasets, pad_datasets

COLUMNS = [f"x{j}" for j in range(P)]


def long_table(lengths, seed=0):
    """Shuffled rows of datasets whose labels do not sort in the order of their lengths."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat([f"g{k}" for k in range(len(lengths))], lengths))
    columns = {name: rng.normal(size=len(labels)) for name in [*COLUMNS, "y"]}
    return {**columns, "weight": rng.uniform(0.5, 2, len(labels)), "label": labels}


def assert_holds_its_groups(padded, table):
    groups = pd.DataFrame(table).groupby("label")
    for X, y, weights, label in zip(*padded, strict=True):
        rows = groups.get_group(label)
        expected = np.zeros((len(y), P + 2))
        expected[: len(rows)] = rows[[*COLUMNS, "y", "weight"]]
        np.testing.assert_array_equal(np.column_stack([X, y, weights]), expected)


@pytest.mark.parametrize("library", ["numpy", "pandas", "categorical", "polars"])
def test_a_long_table_is_padded_in_the_order_of_its_labels(library):
    frame = table = long_table([3, 9, 1, 5] * 3)
    X = np.column_stack([table[name] for name in COLUMNS])
    if library == "polars":
        frame = pl.DataFrame(table)
    elif library != "numpy":
        frame = pd.DataFrame(table, index=np.arange(len(X))[::-1])
        frame = frame.astype({"label": "category"}) if library == "categorical" else frame
    X = X if library == "numpy" else frame[COLUMNS]
    padded = pad_datasets(X, frame["y"], groups=frame["label"], sample_weight=frame["weight"])
    assert padded.X.shape == (12, 9, P)
    assert padded.labels.tolist() == sorted(set(table["label"]))
    assert_holds_its_groups(padded, table)


def test_a_padded_list_fits_as_its_members_do():
    rng = np.random.default_rng(0)
    lengths = [0, 1, N, *rng.integers(2, N, BATCH - 3)]
    designs, responses = (
        [rng.normal(size=(n, P)) for n in lengths],
        [rng.normal(size=n) for n in lengths],
    )
    X, y, weights, labels = pad_datasets(designs, responses)
    coef = jm.fit(X, y, jm.Gaussian(), sample_weight=weights, fit_intercept=True).coef
    expected = [
        np.zeros(P),
        *(Ridge().fit(*data).coef_ for data in zip(designs[1:], responses[1:], strict=True)),
    ]
    np.testing.assert_allclose(coef, expected, atol=1e-5)
    assert labels.tolist() == list(range(BATCH))


def test_targets_come_first_and_float32_is_kept():
    X, y = np.ones((3, 1), np.float32), np.array([[1, 2, 3], [4, 5, 6]], np.float32)
    padded = pad_datasets(X, y, groups=np.array([2**60 + 1, 2**60, 2**60 + 1]))
    assert padded.y.tolist() == [[[2, 0], [1, 3]], [[5, 0], [4, 6]]]
    assert padded.labels.tolist() == [2**60, 2**60 + 1]
    assert padded.X.dtype == padded.y.dtype == padded.sample_weight.dtype == np.float32


def test_a_table_without_rows_has_no_datasets():
    assert pad_datasets(np.zeros((0, 2)), [], groups=[]).X.shape == (0, 0, 2)
    assert bucket_datasets(np.zeros((0, 2)), [], groups=[]) == []


def test_one_giant_group_is_refused_with_its_size_or_bucketed():
    groups = np.concatenate([np.arange(2**17), np.full(2**17 - 1, 7)])
    X, y = np.ones((len(groups), 2), np.float32), np.ones(len(groups), np.float32)
    with pytest.raises(MemoryError, match=r"131,072 rows of dataset 7 needs 256\.0 GiB.*bucket_"):
        pad_datasets(X, y, groups=groups)
    small, giant = bucket_datasets(X, y, groups=groups)
    assert (small.X.shape, giant.X.shape) == ((2**17 - 1, 1, 2), (1, 2**17, 2))


def test_max_bytes_is_the_size_of_the_result():
    lists = [np.ones((5, 2)), np.ones((1, 2))], [np.ones(5), np.ones(1)]
    size = sum(array.nbytes for array in pad_datasets(*lists)[:3])
    pad_datasets(*lists, max_bytes=size)
    with pytest.raises(MemoryError, match="max_bytes"):
        pad_datasets(*lists, max_bytes=size - 1)


def test_buckets_hold_every_group_once_and_are_over_half_full():
    table = long_table([1, 2, 3, 4, 5, 8, 9, 16, 17, 300, 500])
    X = np.column_stack([table[name] for name in COLUMNS])
    buckets = bucket_datasets(X, table["y"], groups=table["label"], sample_weight=table["weight"])
    assert sorted(np.concatenate([b.labels for b in buckets])) == sorted(set(table["label"]))
    for bucket in buckets:
        assert_holds_its_groups(bucket, table)
        assert ((bucket.sample_weight > 0).mean(1) > 0.5).all()


def test_padding_keeps_the_digits_of_timestamps():
    seconds = 1.7e9 + np.arange(5.0)[:, None]
    X, y, weights, _ = pad_datasets([seconds, seconds[:3]], [np.arange(5.0), -np.arange(3.0)])
    result = jm.fit(X, y, jm.Gaussian(scale=np.inf), sample_weight=weights, fit_intercept=True)
    np.testing.assert_allclose(result.coef, [[1], [-1]], 1e-6)


@pytest.mark.parametrize(
    "groups",
    [
        [1.0, np.nan, 1.0],
        ["a", np.nan, "b"],
        [None, None, None],
        pd.Series(["a", pd.NA, "b"], dtype="string"),
        pd.to_datetime(["2020-01-01", None, "2020-01-01"]),
        pl.Series(["a", None, "b"]),
        pl.Series([1, None, 2]),
    ],
)
def test_a_missing_label_is_an_error(groups):
    with pytest.raises(ValueError, match="missing labels"):
        pad_datasets(np.ones((3, 1)), np.ones(3), groups=groups)


@pytest.mark.parametrize(
    ("X", "y", "groups", "error", "message"),
    [
        (np.ones((3, 2)), np.ones(3), None, TypeError, "label as groups"),
        (np.ones((3, 2)), np.ones(3), [0, 1], ValueError, r"groups must have shape \(3,\)"),
        (np.ones((3, 2)), np.ones((3, 1)), [0, 1, 1], ValueError, "targets come first"),
        (np.ones(3), np.ones(3), [0, 1, 1], ValueError, r"X\[:, None\]"),
        ([np.ones((3, 2))] * 2, [np.ones(3)], None, ValueError, "but y lists 1"),
        ([np.ones((3, 2))] * 2, [np.ones(3), np.ones(2)], None, ValueError, r"y\[1\] must have"),
        ([np.ones((1, 2)), np.ones((1, 3))], [[1], [1]], None, ValueError, "same columns"),
        ([], [], None, ValueError, "empty list"),
    ],
)
def test_wrong_shapes_name_the_mend(X, y, groups, error, message):
    with pytest.raises(error, match=message):
        pad_datasets(X, y, groups=groups)
