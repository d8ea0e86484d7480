"""Builds kernels for aarch64 and for this machine, runs the first under qemu, and compares them: `nox -s arm`.

It needs the extra `compiler`, which cross-compiles, and `qemu-aarch64`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"
sys.path.append(str(Path(__file__).parents[1]))

import keras
import ml_dtypes
import numpy as np
from helpers import recorded_jobs

import keras_optx as ox
from keras_optx.ir import codes
from keras_optx.native import kernels, toolchain
from keras_optx.native.source import kernel_source

ROWS, WIDTH = 5, 77  # Whole vectors and blocks, and a part of each.
FOR_ARM = toolchain.Compiler((sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-linux-musl"))
STEPS = [
    (ox.AdamW(global_clipnorm=1.0, use_ema=True), "float32"),
    (ox.Adam(slot_dtype="8bit"), "float32"),
    (ox.Yogi(slot_dtype="bfloat16"), "float16"),
    (ox.Adagrad(rowwise=True, guards=[ox.guards.SkipNonFinite()]), "float32"),
    (ox.Lamb(), "float64"),
]


def programs():
    with recorded_jobs() as jobs:
        for optimizer, dtype in STEPS:
            optimizer.apply([keras.ops.ones((ROWS, WIDTH), dtype)], [keras.Variable("ones", (ROWS, WIDTH), dtype)])
    return list(dict.fromkeys(job.program for job in jobs))


def operands(program, random):
    """The gradient and the columns. One element is denormal in all of them, which both machines must take for 0."""

    def values(shape, dtype, lowest):
        array = random.uniform(lowest, 1, shape)
        array.flat[1] = 1e-39
        return array.astype(getattr(ml_dtypes, dtype, dtype))

    arrays = [values((ROWS, WIDTH), program.gradient_dtype, -1)]
    for per_row, kind in zip(program.per_row, program.storage, strict=True):
        if kind == codes.SCALES:
            arrays.append(random.integers(120, 128, codes.scales_shape((ROWS, WIDTH), program.works_by_rows), "uint8"))
        elif kind in codes.CODES:
            arrays.append(random.integers(1, 256, (ROWS, WIDTH), "uint8"))
        else:
            arrays.append(values((ROWS,) if per_row else (ROWS, WIDTH), kind, 0.1))
    return arrays


def compare(program, folder, random):
    arrays, source = operands(program, random), folder / "kernel.cc"
    given = np.array([ROWS, WIDTH]).tobytes() + random.uniform(0.1, 0.9, program.scalar_count).tobytes()
    given += b"".join(np.int64(array.nbytes).tobytes() + array.tobytes() for array in arrays)
    source.write_text(kernel_source(program, "cpu") + Path(__file__).with_name("host.cc").read_text())

    def run(compiler, flags, *emulator):
        flags = [*flags, *kernels.FLAGS, "-std=c++17", f"-I{toolchain.SOURCES}"]
        compiler.run([str(source), "-o", str(folder / "kernel"), *flags])
        output = subprocess.run([*emulator, folder / "kernel"], input=given, stdout=subprocess.PIPE, check=True).stdout
        return np.frombuffer(output, np.float64, len(program.norms)), output[8 * len(program.norms) :]

    here = toolchain.find_compiler()
    (norms, columns), (arm_norms, arm_columns) = run(here, here.flags_for_this_cpu), run(FOR_ARM, [], "qemu-aarch64")
    assert (columns != b"".join(array.tobytes() for array in arrays[1:])) == bool(program.written_columns)
    assert arm_columns == columns
    np.testing.assert_allclose(arm_norms, norms, rtol=1e-12, equal_nan=False)  # Lanes are added in another order.


def main():
    assert "__ARM_NEON" in FOR_ARM.identity()
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for program in (found := programs()):
            compare(program, Path(folder), random)
    print(f"{len(found)} kernels write the same bits on aarch64.")


if __name__ == "__main__":
    main()
