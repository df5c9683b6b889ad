"""A status is stored only once its values are."""

import subprocess
import sys

import dask.array
import h5py
import numpy as np
import pytest

import jaxmap as jm

X, Y = np.eye(3, dtype=np.float32), np.ones((40, 3), np.float32)
KILLED = """
import os, signal, sys, h5py, numpy as np, jaxmap as jm

class Fatal:
    shape, dtype = (40, 3), np.dtype("f4")

    def __getitem__(self, where):
        if where.start == 32:
            os.kill(os.getpid(), signal.SIGKILL)
        return np.ones(self.shape, self.dtype)[where]

file = h5py.File(sys.argv[1], "r+", locking=False)
stream = jm.fit_stream(np.eye(3), Fatal(), jm.Gaussian(), batch_size=8)
stream.write_into(file["coef"], file["status"])
"""


def test_a_killed_stream_into_compressed_hdf5(tmp_path):
    with h5py.File(tmp_path / "out.h5", "w") as file:
        file.create_dataset("coef", (40, 3), "f4", compression="gzip")
        file["status"] = np.full(40, -1, np.int8)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out.h5"]).returncode == -9
    with h5py.File(tmp_path / "out.h5") as file:
        done = file["status"][:] == jm.Status.CONVERGED
        assert done.any() and not done.all()
        np.testing.assert_allclose(file["coef"][:][done], 0.5, rtol=1e-6)


def test_a_store_that_is_shorter_than_it_says():
    class CutShort:
        shape, dtype = Y.shape, Y.dtype

        def __getitem__(self, where):
            return Y[:35][where]

    coef, status = np.zeros((40, 3), np.float32), np.full(40, -1)
    with pytest.raises(OSError, match="cut short"):
        jm.fit_stream(X, CutShort(), jm.Gaussian(), batch_size=8).write_into(coef, status)
    assert status.tolist() == [0] * 32 + [-1] * 8


def test_a_dask_array_is_no_output():
    with pytest.raises(TypeError, match="dask"):
        jm.fit_stream(X, Y, jm.Gaussian()).write_into(dask.array.zeros((40, 3)), np.zeros(40))
