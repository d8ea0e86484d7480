"""Trains one model with Keras's optimizers and with ours, and compares the weights.

`python -m keras_optx check` prints a table of that for each lowering. The check on first use runs a small version on
one device, as `python -m keras_optx.commands.check DEVICE LOWERING`.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_optx
from keras_optx import lowering
from keras_optx.engine.exclusive import in_a_new_thread
from keras_optx.interface import backend
from keras_optx.native.verdict import MISMATCH, STARTED

_ROWS_ON_FIRST_USE, _ROWS_TO_TIME = 40, 2000
_COLUMNS, _LOOKUPS = 1003, 64  # No width is a multiple of a kernel's block.
_COMPARED_STEPS, _TIMED_STEPS = 3, 10
_HEADER = "| Optimizer | Lowering | Difference | ms a step | Keras, ms | Result |\n|---|---|--:|--:|--:|---|"


class _Case(NamedTuple):
    name: str
    shared: dict[str, Any]  # The arguments that Keras's class takes too.
    own: dict[str, Any]  # On these gradients, they change the result by rounding alone.
    of_lazy_table: dict[str, Any]
    dtypes: tuple[str, ...]  # Of the matrix, the scalar, the table and the lazy table.
    tolerance: float  # For the difference, as a share of the distance that a variable has moved.

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in (self.shared | self.own).items())
        return f"{self.name}({arguments}) on {' and '.join(sorted(set(self.dtypes)))}"


def _cases() -> list[_Case]:
    """Together they use every kind of kernel."""
    single, half = ("float32",) * 4, ("float16", "float16", "bfloat16", "float32")
    return [
        _Case("Adagrad", {}, {}, {"rowwise": True}, single, 1e-3),
        _Case("AdamW", {"global_clipnorm": 1.0, "use_ema": True}, {}, {}, single, 1e-3),
        _Case("Adam", {}, {"slot_dtype": "bfloat16"}, {}, half, 0.02),
        _Case("Adam", {}, {"slot_dtype": "8bit"}, {}, single, 0.06),
        _Case("SGD", {"clipnorm": 1.0}, {}, {}, (backend.scalar_dtype,) * 4, 1e-3),
    ]


class _Linear(keras.Model):
    """A model whose output is linear in its weights, so that a batch dictates their gradients."""

    def __init__(self, rows: int, dtypes: tuple[str, ...], looks_up: bool) -> None:
        super().__init__(name="linear")
        shapes = [(rows, _COLUMNS), (), (8 * rows, 8), (rows, 70)]
        self.parts = [self.add_weight(s, "zeros", d, autocast=False) for s, d in zip(shapes, dtypes, strict=True)]
        self.looks_up, self.built = looks_up, True

    def _initialize_ddp(self) -> None:
        """Keeps Keras from sharing the model with PyTorch's other processes, which take no part in the check."""

    def get_metrics_result(self) -> dict[str, Any]:
        return {}  # Keras would add them up over those processes too.

    def call(self, batch: Any) -> Any:
        by_row, by_column, ids, by_lookup = (x[0] for x in batch)
        matrix, scalar, *tables = self.parts
        total = ops.sum(ops.cast(matrix, "float32") * ops.outer(by_row, by_column)) + ops.cast(scalar, "float32")
        for table in tables:
            # Keras's optimizers get a dense gradient, since on TensorFlow they square a repeated row's parts apart.
            rows = ops.take(table if self.looks_up else table * 1, ids, axis=0)
            # The signs have equal sizes, so that `rowwise` changes nothing.
            signs = np.resize(np.array([1, -1, -1], "float32"), table.shape[1])
            total += ops.sum(ops.cast(rows, "float32") * ops.outer(by_lookup, signs))
        return ops.reshape(total, (1, 1))


class _Outcome(NamedTuple):
    weights: list[np.ndarray]
    milliseconds: float
    lowering: str | None

    def difference_from(self, stock: "_Outcome") -> float:
        pairs = zip(self.weights, stock.weights, strict=True)
        return float(np.max([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]))


def _train(case: _Case, mode: str | None, jit_compile: bool, rows: int, timed_steps: int = 0) -> _Outcome:
    """Trains in that mode of ours or, if `mode` is `None`, with Keras's optimizer on float32 weights."""
    model = _Linear(rows, case.dtypes if mode else ("float32",) * 4, looks_up=mode is not None)
    if mode:
        lazy = keras_optx.Group(model.parts[-1:], lazy=True, **case.of_lazy_table)
        optimizer = getattr(keras_optx, case.name)(0.1, groups=[lazy], **case.shared, **case.own)
    else:
        optimizer = getattr(keras.optimizers, case.name)(0.1, **case.shared)
    model.compile(optimizer, lambda _, output: output, jit_compile=jit_compile)
    random = np.random.default_rng(0)
    # Every step looks up the same rows, so that `lazy` changes nothing.
    ids = (random.zipf(1.5, (1, _LOOKUPS)) % rows).astype("int32")

    def timed_step() -> float:
        by_row, by_column, by_lookup = (
            random.normal(size=(1, n)).astype("float32") for n in (rows, _COLUMNS, _LOOKUPS)
        )
        start = time.perf_counter()
        model.train_on_batch((by_row, by_column, ids, by_lookup), np.zeros((1, 1)))
        return 1e3 * (time.perf_counter() - start)

    with lowering.using(mode or "auto"):
        times = [timed_step() for _ in range(_COMPARED_STEPS)]
        weights = [backend.to_numpy(part).astype("float64") for part in model.parts]
        times = [timed_step() for _ in range(timed_steps)] or times
    return _Outcome(weights, statistics.median(times), getattr(optimizer, "lowering", None))


def _native_ways() -> list[bool]:
    """The values of `jit_compile` under which a step can be native."""
    if backend.name != "tensorflow":
        return [backend.name == "jax"]
    from keras_optx.frameworks.tensorflow import xla

    return [False, True] if xla.has_custom_calls() else [False]


def report(has_native: bool) -> bool:
    """Prints the table. Returns whether every row agrees with Keras."""
    print("\nTraining with Keras's optimizers and with ours. This takes a minute or two.", flush=True)
    ways = [*(("native", jit) for jit in _native_ways() if has_native), ("portable", backend.name == "jax")]
    rows = []
    for case in _cases():
        train = functools.cache(functools.partial(_train, case, rows=_ROWS_TO_TIME, timed_steps=_TIMED_STEPS))
        rows += [_row(case, train, mode, jit_compile) for mode, jit_compile in ways]
    print("", _HEADER, *rows, sep="\n", flush=True)  # All at once, so that no log line falls between the rows.
    return all(row.endswith("| ok |") for row in rows)


def _row(case: _Case, train: Callable[[str | None, bool], _Outcome], mode: str, jit_compile: bool) -> str:
    where, stock = ", jit_compile" if jit_compile and backend.name == "tensorflow" else "", train(None, jit_compile)
    try:
        ours = train(mode, jit_compile)
    except Exception as error:  # The other rows still belong in the report.
        return f"| {case} | {mode}{where} | | | | FAILED: {' '.join(repr(error).split())[:500]} |"
    difference = ours.difference_from(stock)
    figures = f"{difference:.1e} | {ours.milliseconds:.1f} | {stock.milliseconds:.1f}"
    return f"| {case} | {ours.lowering}{where} | {figures} | {'ok' if difference <= case.tolerance else 'MISMATCH'} |"


def _first_fault(device: str, name: str, announce: Callable[[], None] = lambda: None) -> str | None:
    """Says how the native lowering of that `name` differs from Keras, if it does."""
    cases, (plain, *others) = _cases(), _native_ways()
    # PyTorch's tensors are on "cpu". Keras would take "cpu:0" for another device, and train copies of the variables.
    with keras.device("cpu" if (backend.name, device) == ("torch", "cpu:0") else device):
        expected = [_train(case, None, plain, _ROWS_ON_FIRST_USE) for case in cases]
        announce()
        for case, stock in zip(cases, expected, strict=True):
            # One case shows whether XLA's calls arrive. On a GPU they are made only on request.
            for jit_compile in [plain, *others] if case is cases[0] and name == "native-cpu" else [plain]:
                ours = _train(case, "native", jit_compile, _ROWS_ON_FIRST_USE)
                if ours.lowering != name:
                    raise RuntimeError(f"The step ran as {ours.lowering}.")
                if not (difference := ours.difference_from(stock)) <= case.tolerance:
                    return f"under {case}, a variable is off by {difference:.3g} of the distance that it has moved."
    return None


def in_this_process(device: str, name: str) -> str | None:
    """The check on first use, outside whatever trace or strategy the user's first step is in."""
    return in_a_new_thread(lambda: _first_fault(device, name))


def main(device: str, name: str) -> None:
    if fault := _first_fault(device, name, lambda: print(STARTED, flush=True)):
        print(fault, file=sys.stderr)
        sys.exit(MISMATCH)


if __name__ == "__main__":
    main(*sys.argv[1:])
