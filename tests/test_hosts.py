"""Two processes fit one global batch. Run as a script, this file is one of them."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

HOSTS = 2


def make_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(16, 20, 4)).astype(np.float32)
    X[13, :, 1] = X[13, :, 0] + 1e-3 * X[13, :, 1]  # only the second host has a hard dataset
    return X, rng.normal(size=(16, 20)).astype(np.float32)


def fit(X, y):
    import jaxmap as jm

    return jm.fit(X, y, jm.Gaussian(scale=100.0))


def run_host(address, index, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, HOSTS, index, coordinator_bind_address=address)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("batch",)), jax.P("batch"))
    own = (np.split(array, HOSTS)[index] for array in make_data())
    result = fit(*(jax.make_array_from_process_local_data(sharding, array) for array in own))
    result.raise_for_status()
    np.save(
        folder / f"{index}.npy", np.concatenate([s.data for s in result.coef.addressable_shards])
    )


def test_two_hosts_get_the_answers_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, __file__, address, str(index), tmp_path])
        for index in range(HOSTS)
    ]
    try:
        assert [host.wait(120) for host in hosts] == [0] * HOSTS
    finally:
        for host in hosts:
            host.kill()
    coef = np.concatenate([np.load(tmp_path / f"{index}.npy") for index in range(HOSTS)])
    np.testing.assert_allclose(coef, fit(*make_data()).coef, rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    run_host(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
