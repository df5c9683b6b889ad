"""`save`, `load` and new pickles give back what they were given, or say why they cannot."""

import copy
import json
import pickle
import pickletools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxmap as jm

FORMAT0 = Path(__file__).parent / "stored" / "format0"
X, y, *_ = np.load(FORMAT0 / "inputs.npz").values()
EXAMPLES = sorted(
    file.stem for file in FORMAT0.glob("*.pickle") if not file.stem.startswith(("regr", "status"))
)


@pytest.fixture(params=EXAMPLES)
def example(request):
    with jax.enable_x64(request.param.endswith("float64")):
        yield pickle.loads((FORMAT0 / f"{request.param}.pickle").read_bytes())


@pytest.fixture
def file(tmp_path):
    return tmp_path / "result.npz"


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert type(ours) is type(theirs)
        assert_array_equal(ours, theirs, strict=True)


def test_a_file_gives_back_every_bit_and_holds_nothing_private(example, file):
    jm.save(file, example)
    assert_same(jm.load(file), example)
    with np.load(file, allow_pickle=False) as archive:
        words = " ".join([*dict(archive), archive["jaxmap"].item()])
    assert not any(mark in words for mark in ('"_', "._", " _"))


def test_files_and_pickles_of_format_1_open(example, request):
    """They were made from the pickles of format 0, by the first release that wrote format 1."""
    stem = FORMAT0.with_name("format1") / request.node.callspec.params["example"]
    assert_same(jm.load(stem.with_suffix(".npz")), example)
    assert_same(pickle.loads(stem.with_suffix(".pickle").read_bytes()), example)


def test_a_new_pickle_names_no_private_module(example):
    pickled = pickle.dumps(example)
    texts = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    assert "_restore" in texts and not any(text.startswith("jaxmap.") for text in texts)
    assert_same(pickle.loads(pickled), example)
    assert_same(copy.deepcopy(example), example)


def test_a_status_and_odd_leaves_survive_a_pickle():
    assert pickle.loads(pickle.dumps(jm.Status.MAX_STEPS)) is jm.Status.MAX_STEPS
    prior = jm.Laplace([1.0, 2.0], jax.ShapeDtypeStruct((2,), np.float32))
    assert vars(pickle.loads(pickle.dumps(prior))) == vars(prior)


def test_priors_as_users_write_them(file):
    jm.save(file, jm.ElasticNet([0, 1], np.inf, jnp.ones(2, jnp.bfloat16), positive=np.True_))
    prior = jm.load(file)
    assert prior.loc.tolist() == [0, 1] and prior.laplace_scale == np.inf and prior.positive
    assert prior.gaussian_scale.dtype == jnp.bfloat16
    assert jm.fit(X[:, :2], y, prior).converged.all()


def test_text_labels_need_no_pickle(file):
    padded = jm.pad_datasets(X, y[0], groups=np.array(["b", "a"] * 6, object))
    jm.save(file, padded)
    assert jm.load(file).labels.tolist() == ["a", "b"]


@pytest.mark.parametrize("on_host", [False, True])
def test_float64_state_is_refused_with_x64_off(on_host, file):
    with jax.enable_x64(True):
        summary = jm.summarize(np.float64(X), np.float64(y))
        jm.save(file, jax.device_get(summary) if on_host else summary)
        pickled = pickle.dumps(summary)
    for opening in (lambda: jm.load(file), lambda: pickle.loads(pickled)):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            opening()


def test_a_float64_prior_from_numpy_opens_with_x64_off(file):
    tuned = jm.tune(X, y, jm.Laplace(np.zeros(3)), folds=3)
    jm.save(file, tuned)
    assert_same(jm.load(file), tuned)


def test_damaged_and_foreign_files_are_refused(file):
    jm.save(file, jm.Gaussian(np.arange(300.0)))
    whole = file.read_bytes()
    np.savez(file, loc=np.zeros(3))
    spoilt = [whole[:length] for length in range(0, len(whole), 97)]
    spoilt += [file.read_bytes(), pickle.dumps(jm.Gaussian()), whole[:999] + b"!" + whole[1000:]]
    for content in spoilt:
        file.write_bytes(content)
        with pytest.raises(ValueError, match="damaged or cut short, or was not written by"):
            jm.load(file)


def test_a_newer_format_is_refused(file):
    np.savez(file, jaxmap=json.dumps({"version": 2, "value": {"record": "Unheard of"}}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        jm.load(file)


def test_a_failed_save_leaves_the_old_file_alone(file, monkeypatch):
    def fill_the_disk(stream, **_):
        stream.write(b"PK")
        raise OSError("No space left on device")

    jm.save(file, jm.Laplace(scale=2.0))
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jm.save(file, jm.Laplace(scale=3.0))
    assert jm.load(file).scale == 2.0
    assert list(file.parent.iterdir()) == [file]


def test_what_cannot_be_saved_says_why(file):
    with pytest.raises(TypeError, match="path comes first"):
        jm.save(jm.Gaussian(), file)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda scale: jm.save(file, jm.Gaussian(scale=scale)))(1.0)
    with pytest.raises(TypeError, match="scale holds Python objects"):
        jm.save(file, jm.Gaussian(scale=object()))
