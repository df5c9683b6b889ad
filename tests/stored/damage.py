"""Damage files in many ways, and load each under a cap on memory and time. Takes a folder."""

import io
import json
import resource
import sys
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np

import jaxmap as jm

SPARE_BYTES, SPARE_SECONDS, BOMB_BYTES = 2**27, 60, 2**28
FORMAT1 = Path(__file__).parent / "format1"
FILE = Path(sys.argv[1], "damaged.npz")
rng = np.random.default_rng(0)


def saved(value):
    jm.save(FILE, value)
    return FILE.read_bytes()


def zipped(entries):
    np.savez(stream := io.BytesIO(), **entries)
    return stream.getvalue()


def with_member(raw, name, chunks, compression=zipfile.ZIP_STORED):
    """The archive with other bytes for one member, under a checksum that is right."""
    stream = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(raw)) as old,
        zipfile.ZipFile(stream, "w", compression, 1) as new,
    ):
        for other in set(old.namelist()) - {name}:
            new.writestr(other, old.read(other), zipfile.ZIP_STORED)
        with new.open(name, "w") as member:
            member.writelines(chunks)
    return stream.getvalue()


def header(count):
    fields = {"descr": "<f4", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()


def forgeries(raw):
    """Sound archives with the wrong contents."""
    entries = dict(np.load(io.BytesIO(raw)))
    description = json.loads(entries["jaxmap"].item())
    for name in sorted(entries.keys() - {"jaxmap"})[::3]:
        array = entries[name]
        yield f"no {name}", zipped({key: x for key, x in entries.items() if key != name})
        changes = [array[None], np.repeat(array, 7, 0), array.astype(object), array.astype(str)]
        with np.errstate(over="ignore"):
            changes += [array.astype(np.float16), array + 0j]
        for k, changed in enumerate(changes):
            yield f"change {k} of {name}", zipped(entries | {name: changed})
    yield "an extra entry", zipped(entries | {"extra": np.zeros(1)})
    yield "terabytes", with_member(raw, f"{name}.npy", [header(10**13)])
    fields = description["value"]["fields"]
    texts = ["[" * 10**5, "[]", "{}", json.dumps(description | {"value": 1})]
    for wrong in (fields | {"extra": 1}, dict(list(fields.items())[1:])):
        texts += [json.dumps(description | {"value": description["value"] | {"fields": wrong}})]
    for text in texts:
        yield text[:50], zipped(entries | {"jaxmap": text})


def flips(raw, places):
    for place in places:
        damaged = bytearray(raw)
        damaged[place] ^= 1 << int(rng.integers(8))
        yield f"a bit of byte {place}", damaged


def refuse(cases, unless_it_is=None):
    for case, content in cases:
        FILE.write_bytes(content)
        try:
            found = jm.load(FILE)
        except ValueError as error:
            assert "damaged" in str(error), case
            continue
        assert jax.tree.structure(found) == jax.tree.structure(unless_it_is), case
        for ours, theirs in zip(*map(jax.tree.leaves, (found, unless_it_is)), strict=True):
            np.testing.assert_array_equal(ours, theirs, case, strict=True)


names = ("models/posterior_huber", "models/summary_weighted", "models/significance", "path")
old = [(FORMAT1 / f"{name}.npz").read_bytes() for name in names]
new = [saved(jm.load(FORMAT1 / f"{name}.npz")) for name in names]
# Longer than one read of the archive, so that a header can be parsed before its checksum is known.
prior = jm.Gaussian(rng.normal(size=(2000, 3)), np.ones(3))
large = saved(prior)
zeros = [header(BOMB_BYTES // 4), *[bytes(2**20)] * (BOMB_BYTES // 2**20)]
bomb = with_member(large, "loc.npy", zeros, zipfile.ZIP_DEFLATED)

warnings.simplefilter("error")
mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES,) * 2)
spent = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
resource.setrlimit(resource.RLIMIT_CPU, (int(spent) + SPARE_SECONDS,) * 2)

refuse([("a bomb", bomb), *((f"cut at {k}", large[:k]) for k in range(0, len(large), 997))])
refuse(flips(large, [*range(250), *range(large.index(b"PK\1\2"), len(large))] * 4), prior)
for raw in (*old, *new):
    FILE.write_bytes(raw)
    value = jm.load(FILE)
    refuse(forgeries(raw))
    refuse(flips(raw, rng.integers(len(raw), size=100)), value)
