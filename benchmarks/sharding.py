"""Prints the bytes of state on each replica, and the time of a training step, with `shard_state` and without.

The replicas are four CPU devices, or on PyTorch two processes. Each run is a process of its own.
"""

import collections
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

WIDTH, DEPTH, BATCH, STEPS, ROUNDS = 1024, 16, 32, 4, 5


def _distributed(backend, meeting):
    import keras

    if backend == "tensorflow":
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
        return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(4)]).scope()
    if backend == "torch":
        import torch

        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=2, rank=int(os.environ["RANK"]))
    return keras.distribution.DataParallel(auto_shard_dataset=False).scope()


def _held(backend, value):
    """The bytes of one variable, by device."""
    if backend == "jax":
        return {shard.device: shard.data.nbytes for shard in value.addressable_shards}
    if backend == "tensorflow":
        return {copy.device: np.asarray(copy).nbytes for copy in getattr(value, "values", [value])}
    return {"here": value.nbytes}


def replica(backend, shard_state, meeting):
    import keras

    import keras_optx as ox

    x, times, held = np.ones((STEPS * BATCH, WIDTH), "float32"), [], collections.Counter()
    with _distributed(backend, meeting):
        model = keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH, "tanh") for _ in range(DEPTH))])
        model.compile(ox.Adam(1e-5, shard_state=shard_state == "True"), "mse")
        for _ in range(1 + ROUNDS):
            start = time.perf_counter()
            model.fit(x, x, batch_size=BATCH, verbose=0)
            times.append((time.perf_counter() - start) / STEPS)
        for variable in model.optimizer.variables:
            held.update(_held(backend, variable.value))
    sizes = ", ".join(f"{size / 2**20:.1f}" for size in held.values())
    print(f"| {backend} | {shard_state} | {sizes} | {1e3 * statistics.median(times[1:]):.0f} |", flush=True)


def main():
    print("| Backend | `shard_state` | MiB of state, by replica | ms a step |\n|---|---|---|--:|", flush=True)
    shared = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    for backend in ("jax", "tensorflow", "torch"):
        for shard_state in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, backend, str(shard_state), f"{folder}/meeting"]
                environment = os.environ | shared | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
                ranks = range(2 if backend == "torch" else 1)
                processes = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}) for rank in ranks]
                if any([process.wait() for process in processes]):  # noqa: C419 - it waits for all.
                    sys.exit(f"A replica failed on {backend}.")


if __name__ == "__main__":
    replica(*sys.argv[1:]) if sys.argv[1:] else main()
