"""Runs tests with our C++ and its generated kernels under AddressSanitizer and UndefinedBehaviorSanitizer.

    python tests/sanitize.py [PYTEST OPTIONS]

The backend is `KERAS_BACKEND`, or else PyTorch, where the passes, the kernels and the CUDA launcher need no TensorFlow.
"""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent
FLAGS = "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# Under these checks, g++ cannot evaluate the constants in TensorFlow's headers. A null pointer still crashes.
NOT_FOR_TENSORFLOW = "-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute"
EVERYTHING = [str(TESTS / name) for name in ("optimizers/test_conformance.py", "step", "lowering", "native")]
EVERYTHING += [str(TESTS / "saving/test_keras_ways.py")]


def environment():
    # The runtime has to be loaded before Python's first allocation, and the C++ library before its first exception.
    names = ("libasan.so", "libstdc++.so")
    paths = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    backend = os.environ.get("KERAS_BACKEND", "torch")
    return {
        "KERAS_BACKEND": backend,
        "CXX": f"env -u LD_PRELOAD g++ {FLAGS} {NOT_FOR_TENSORFLOW if backend == 'tensorflow' else ''}",
        "LD_PRELOAD": " ".join(paths),
        # Python leaks by design, and the frameworks' own allocations are not ours to judge.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
    }


if __name__ == "__main__":
    chosen = sys.argv[1:] or [
        *EVERYTHING,
        "-k",
        "not (portable or slow or test_build)",
    ]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--capture=sys"]
    sys.exit(subprocess.run([*pytest, *chosen], env=os.environ | environment()).returncode)
