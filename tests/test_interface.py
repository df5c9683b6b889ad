"""The public names and signatures, which programs rely on, and how results print."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxmap as jm
from jaxmap import estimators, tables, xarray

EXTRAS = {"sklearn", "pandas", "polars", "matplotlib", "tqdm", "zarr", "h5py", "flax", "numpyro"}
EXTRAS |= {"xarray", "dask", "narwhals"}


def bare_signature(function):
    signature = inspect.signature(function)
    public = (p for p in signature.parameters.values() if not p.name.startswith("_"))
    parameters = [p.replace(annotation=p.empty) for p in public]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def public_interface():
    for module in (jm, estimators, tables, xarray):
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.isclass(value):
                prefix = "" if module is jm else f"{module.__name__}."
                yield f"{prefix}{name}{bare_signature(value)}"
                continue
            built_by_users = module is estimators or hasattr(value, "prox")
            yield f"{name}{bare_signature(value) if built_by_users else ''}"
            yield from members(name, value)


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("jaxmap")]
    names = {member for base in own for member in vars(base)}
    names |= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(m for m in names if not m.startswith("_") and not m.endswith("_request")):
        value = getattr(cls, member, None)
        yield f"{name}.{member}{bare_signature(value) if inspect.isfunction(value) else ''}"


def test_the_interface_is_the_released_one():
    """Lines may be added to the file, and options to a line. Nothing may be taken away."""
    released = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert list(public_interface()) == released
    assert [int(status) for status in jm.Status] == [0, 1, 2, 3]
    modules = {"core", "estimators", "tables", "xarray"}
    assert {name for name in vars(jm) if name[0] != "_"} == {*jm.__all__, *modules}


def test_importing_loads_no_extra():
    program = "import sys, jaxmap; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "jaxmap" in loaded
    assert not EXTRAS.intersection(loaded)


def test_a_large_result_prints_counts_and_not_numbers():
    coef, zeros = np.tile(np.float32([1, 0, 0, 2]), (10**5, 1)), np.zeros(10**5, np.int32)
    status = zeros.copy()
    status[[7, 9]] = jm.Status.MAX_STEPS
    result = jm.Fit(coef, zeros, status, zeros, zeros)
    assert repr(result) == "Fit(coef=float32[100000, 4], 99998 CONVERGED, 2 MAX_STEPS, 50% zeros)"
    for report in (result, jm.Path(np.ones(10**5), result)):
        summary = report.summary()
        assert len(summary) < 500
        for part in ("(100000,)", "2 to 2", "2 MAX_STEPS (the first at index [7])", "max_steps"):
            assert part in summary
        with pytest.raises(jm.FitError):
            report.raise_for_status()


def test_the_reference_has_every_name_and_argument():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", page))))
    names = set(re.findall(r"\w+", re.sub(r"=[^,)]*|\*\*\w+", "", " ".join(public_interface()))))
    assert names - quoted == {"self"}
