"""Proves the CUDA lowering on a machine with a GPU: `python tests/on_gpu.py`.

For each of PyTorch and TensorFlow that is installed and sees a GPU, it runs the conformance table, `fit`,
compute-sanitizer and the benchmark. It installs nothing; it needs Keras and pytest.
"""

import argparse
import concurrent.futures
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SELECTIONS = [
    ("test_conformance.py", "stock_keras"),
    ("test_conformance.py", "native and both_types"),
    ("test_conformance.py", "native and not stock_keras and not both_types"),
    ("test_sparse.py", "native and not s4 and not s6"),
    ("test_inputs.py", "native"),
    ("test_half.py", "native or random_bits"),
    ("test_training.py", "native and (test_fit or mixed_precision or accumulate)"),
]


def _run(backend, command):
    environment = {
        "KERAS_BACKEND": backend,
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), *sys.path]),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def _report(backend, title, command):
    done = _run(backend, command)
    print(f"== {backend}: {title}: {'FAILED' if done.returncode else 'passed'}\n{done.stdout[-3000:]}", flush=True)
    return done.returncode == 0


def _prove(backend):
    if not _report(backend, "build and first-use check", [sys.executable, "-m", "keras_optx", "build"]):
        return False
    jobs = [(f"{name}: {words}", [*PYTEST, f"tests/{name}", "-k", words]) for name, words in SELECTIONS]
    if backend == "torch":
        jobs.append(("test_torch.py", [*PYTEST, "tests/test_torch.py"]))
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    for tool in ("memcheck", "racecheck", "synccheck"):
        # Without the allocator's pool, a write past a tensor's end is a write past an allocation's.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "TF_GPU_ALLOCATOR=cuda_malloc"]
        command += [sanitizer or "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=optx_"]
        jobs.append((tool, [*command, sys.executable, "-m", "keras_optx.commands.gpu_check", "gpu:0"]))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda job: _report(backend, *job), jobs))
    benchmark = [sys.executable, "benchmarks/run.py", f"gpu-{backend}", "--rounds=4"]
    return all([*results, _report(backend, "benchmark", benchmark)])


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    probe = [sys.executable, "-c", "import helpers; raise SystemExit(not helpers.ON_GPU)"]
    backends = [backend for backend in ("torch", "tensorflow") if _run(backend, probe).returncode == 0]
    if not backends:
        sys.exit("Neither PyTorch nor TensorFlow, with Keras, sees a GPU here.")
    sys.exit(not all(list(map(_prove, backends))))


if __name__ == "__main__":
    main()
