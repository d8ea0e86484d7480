"""Proves the step on a machine with a GPU, within ten minutes: `python tests/on_gpu.py`.

On each backend that is installed and sees a GPU, it runs the tests that concern a device, and then the benchmarks. It
goes on past a failure, and ends with a line for each check. It installs nothing; it needs Keras, pytest and
pytest-xdist.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TESTS_END, BENCHMARKS_END = 330, 570  # In seconds from the start.
START = time.monotonic()
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    "PYTHONUNBUFFERED": "1",
    # Many processes share the GPU.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
CONFORMANCE = "tests/optimizers/test_conformance.py"
FEATURES = ["tests/step", "tests/engine", "tests/test_guards.py", "tests/test_rules.py", "tests/saving"]


class Check(NamedTuple):
    backend: str
    title: str
    command: list[str]
    ends_by: int = TESTS_END


class Result(NamedTuple):
    check: Check
    verdict: str
    output: str


def run(check, shown=4000):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | ENVIRONMENT | {"KERAS_BACKEND": check.backend}
        process = subprocess.Popen(
            check.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(max(START + check.ends_by - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read().strip()
    tail = output[-shown:] if verdict != "passed" or check.ends_by > TESTS_END else output.rpartition("\n")[2]
    print(f"== {check.backend}: {check.title}: {verdict} at {time.monotonic() - START:.0f} s\n{tail}", flush=True)
    return Result(check, verdict, output)


def python(*arguments):
    return [sys.executable, *arguments]


def tests_of(backend, every):
    def pytest(title, share, *arguments):
        """`share` is its sixteenths of the cores."""
        workers = share * (os.cpu_count() or 1) // 16
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow", f"-n{workers}", f"--every={every}"]
        return Check(backend, title, python("-m", "pytest", *options, *arguments))

    rows = pytest("rows in `fit`, and the custom call", 2, "tests/engine/test_lookups.py", "tests/lowering/test_xla.py")
    products = pytest("matrix methods, with the device's own products", 1, "tests/optimizers/test_accelerators.py")
    recommended = pytest("`recommended`", 1, "tests/recommendation")
    if backend == "jax":
        return [
            rows,
            products,
            recommended,
            pytest("both steps against Keras and the formulas", 3, CONFORMANCE, "tests/step/test_half.py"),
        ]
    checks = [
        rows,
        products,
        recommended,
        pytest("the native step against stock Keras and the formulas", 2, CONFORMANCE, "-k", "native"),
        pytest("the portable step against the formulas", 1, CONFORMANCE, "-k", "portable"),
        pytest("sparse rows, half precision, fit, guards and saving", 7, *FEATURES, "-k", "not portable"),
    ]
    if backend == "torch":
        lowerings = ["tests/lowering", "--ignore=tests/lowering/test_machine_code.py"]
        checks.append(pytest("the native step against the CPU's, and hard cases", 2, *lowerings))
    return checks


def sanitizers_of(backend):
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if not sanitizer:
        print("compute-sanitizer is not installed, so its checks are left out.")
    # Without the allocator's pool, a write past a tensor's end is a write past an allocation's.
    start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "TF_GPU_ALLOCATOR=cuda_malloc", sanitizer, "--error-exitcode=1"]
    start.append("--launch-timeout=120")  # On a busy machine, importing a framework outlasts its default.
    # It would also attach to the compilers that XLA starts, which ends the process.
    ours_alone = ["--kernel-name=kns=optx_", "--target-processes=application-only"]
    step = [*ours_alone, *python("-m", "keras_optx.commands.check", "gpu:0", "native-cuda")]
    tools = ("memcheck", "racecheck", "synccheck") if sanitizer else ()
    return [Check(backend, tool, [*start, f"--tool={tool}", *step]) for tool in tools]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulator", action="store_true", help="rehearse a sample on a CPU, with an emulated driver")
    parser.add_argument("--logs", type=Path, help="a file for all the output")
    options = parser.parse_args()
    if options.emulator:
        ENVIRONMENT["KERAS_OPTX_TEST_ON_EMULATOR"] = "1"
    wanted = ["torch"] if options.emulator else ["torch", "jax", "tensorflow"]
    code = "import helpers; print('GPU' if helpers.ON_GPU or helpers.ON_EMULATOR else 'CPU alone')"
    probes = [Check(name, "devices", python("-c", code)) for name in wanted if importlib.util.find_spec(name)]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(run, probes))
        backends = [result.check.backend for result in results if "GPU" in result.output.splitlines()]
        results += pool.map(run, [Check(name, "first use", python("-m", "keras_optx", "build")) for name in backends])
        checks = [check for backend in backends for check in tests_of(backend, every=25 if options.emulator else 1)]
        checks += [check for backend in backends if not options.emulator for check in sanitizers_of(backend)]
        results += pool.map(run, checks)
    for backend in backends:
        few = ["--only=tiny", "--rounds=1"] if options.emulator else ["--rounds=4"]
        results.append(
            run(Check(backend, "benchmarks", python("benchmarks/run.py", f"gpu-{backend}", *few), BENCHMARKS_END))
        )
    if options.logs:
        options.logs.write_text("".join(f"== {r.check.backend}: {r.check.title}\n{r.output}\n" for r in results))
    print("", *(f"{verdict:12}{check.backend}: {check.title}" for check, verdict, _ in results), sep="\n")
    if not backends:
        sys.exit("No backend that could be started sees a GPU.")
    sys.exit(any(result.verdict != "passed" for result in results))


if __name__ == "__main__":
    main()
