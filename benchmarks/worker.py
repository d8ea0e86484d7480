"""One contestant in a process of its own: `worker.py WORKLOAD LIBRARY:RECIPE:MODE[:avx2|:native|:portable|:c]`.

It answers each line on its input with the times of a short burst of steps, so that contestants can take turns.
"""

import functools
import json
import os
import resource
import sys
import time

import matrix_peers
import steps

BURST_SECONDS = 0.25
WARM_UP_STEPS = 25  # By then an eager loop runs as it will from there on.


def _timed(function, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    steps.wait()
    return (time.perf_counter() - start) / repeats


def choose_backend(mode, lowering="native"):
    """To be called before Keras is imported."""
    name = mode if mode in ("jax", "torch") else "tensorflow"
    os.environ.update(KERAS_BACKEND=name, KERAS_OPTX_LOWERING=lowering, TF_CPP_MIN_LOG_LEVEL="3")


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(workload, contestant):
    library, recipe, mode, *options = contestant.split(":")
    if "avx2" in options:
        os.environ.update(CXX="g++ -mno-avx512f", ATEN_CPU_CAPABILITY="avx2")
    if "c" in options:  # TensorFlow's headers then do not compile, which leaves the ops on its C interface.
        os.environ.update(CXX="g++ -Wfatal-errors -Dtensorflow=0")
    choose_backend(mode, "portable" if "portable" in options else "native")
    # On a GPU the host runs ahead, as it does in training, and the slower of the two sets the time.
    repeats = 1 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or workload.startswith("fit") else 20
    steps_per_call = 1
    if workload.startswith("fit"):
        step, steps_per_call = steps.fit_epoch(workload, recipe, library, mode)
    elif library in ("torch", "optax", "peer"):
        step = getattr(steps, f"{library}_step")(workload, recipe)
    elif library in ("pytorch", "pytorch_optimizer", "heavyball"):
        step = matrix_peers.on_pytorch(workload, recipe, library)
    elif mode == "mirrored":
        step = steps.mirrored_step(workload, recipe, library)
    else:
        step = steps.keras_step(workload, recipe, library, mode)
    if recipe in ("SOAP", "Shampoo"):  # A whole period is timed, with its one renewal of the bases.
        step, steps_per_call = functools.partial(_timed, step, matrix_peers.PERIOD), matrix_peers.PERIOD
    first = _timed(step)
    for _ in range(WARM_UP_STEPS if (library, mode) == ("optx", "eager") else 0):
        step()
    print(json.dumps(first), flush=True)
    for _ in sys.stdin:
        if steps_per_call == 1:
            _timed(step)  # The others have had the caches since the last burst.
        times, end = [], time.perf_counter() + BURST_SECONDS
        while not times or time.perf_counter() < end:
            times.append(_timed(step, repeats) / steps_per_call)
        print(json.dumps({"times": times, "peak_bytes": peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
