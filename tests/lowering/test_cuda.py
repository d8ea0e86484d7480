"""The CUDA lowering without a GPU: NVRTC compiles the kernels, and the launcher runs them on an emulator.

With a GPU, the same tests run on it, apart from those of the launcher's dealings with the driver.
"""

import contextlib
import ctypes
import itertools
import sys
import unittest.mock

import cuda_emulator
import keras
import numpy as np
import pytest
import table
from exact_run import Halving, exact_run
from helpers import ON_GPU, Sparse, apply, assert_close, assert_same_bits, no_warning, snapshot, tensor, variable

import keras_optx as ox
from keras_optx import lowering as lowerings
from keras_optx.interface import backend
from keras_optx.ir.program import Node, Program
from keras_optx.lowering.job import Job, Visit
from keras_optx.native import kernels, nvrtc, verdict
from keras_optx.native.source import kernel_source

pytestmark = [pytest.mark.only("torch"), pytest.mark.filterwarnings("ignore:.*lazy group")]
FLOAT32 = itertools.repeat("float32")
BYTES = {"slot_dtype": "8bit"}


@pytest.fixture(scope="module")
def programs(pytestconfig):
    """Those of a few cases that use every header. With `--exhaustive`, also those of the table, some in float64."""
    runs = [
        (table.Case("Adagrad", {"rowwise": True, "clipnorm": 1.0}), ["float64"] * 5),
        (table.Case("Adam", {"slot_dtype": "bfloat16"}), ["float16"] * 5),
        (table.Case("LazyAdam", {**BYTES, "clipnorm": 1.0}), FLOAT32),
    ]
    if exhaustive := pytestconfig.getoption("exhaustive"):
        runs += [(table.Case("Adam", BYTES), FLOAT32), (runs[1][0], ["bfloat16", "float32"] + ["bfloat16"] * 3)]
        for index, case in enumerate(table.STOCK + table.OURS + table.GUARDED):
            runs.append((case, ["float64" if index % 11 == 0 else "float32"] + ["float32"] * 4))
    found, original = {}, kernels.kernel_address
    weights, gradients = table.stream(table.SHAPES if exhaustive else table.SHAPES[:1], table.SPARSE, steps=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_OPTX_LOWERING", "native")
        patch.setattr(kernels, "kernel_address", lambda program: found.setdefault(program, original(program)))
        for case, dtypes in runs:
            table.train(case, weights, gradients, dtypes)
    return list(found)


@pytest.mark.slow
@pytest.mark.parametrize("quarter", range(4))  # On a busy machine, the whole would outlast the limit for one test.
def test_nvrtc_compiles_the_kernels_of_the_table(programs, quarter, pytestconfig):
    assert len(programs) > (80 if pytestconfig.getoption("exhaustive") else 4)
    compiler, target = nvrtc.find(100), ["sm_75", "sm_100"][quarter % 2]
    for program in programs[quarter::4]:
        image, log = compiler.compile(kernel_source(program, "cuda"), target)
        assert image.startswith(b"\x7fELF")
        assert not log


@pytest.mark.slow
def test_nvrtc_compiles_for_a_virtual_architecture(programs):
    assert b".entry optx_flat" in nvrtc.find(90).compile(kernel_source(programs[0], "cuda"), "compute_90")[0]


def test_architectures_that_nvrtc_does_not_know():
    compiler = nvrtc.find(30)
    assert compiler.target(990) == f"compute_{compiler.architectures[-1]}"
    with pytest.raises(ox.NativeUnavailableError, match="does not know the architecture sm_30"):
        compiler.target(30)


@pytest.fixture
def emulator(monkeypatch):
    if ON_GPU or (nvrtc.driver_version() is not None and not cuda_emulator.driver.cache_info().currsize):
        pytest.skip("A real CUDA driver is installed.")
    monkeypatch.setenv("KERAS_OPTX_LOWERING", "native")
    yield cuda_emulator.install(monkeypatch)
    assert cuda_emulator.number("context_depth").value == 0


@pytest.fixture
def gpu(request, native):
    """A real one, or else the emulator. It gives a scope in which steps run on the CPU."""
    if ON_GPU:
        return lambda: keras.device("cpu")
    on_cpu = request.getfixturevalue("emulator").on_cpu
    return lambda: unittest.mock.patch("keras_optx.frameworks.torch.native.CpuLowering", on_cpu)


EMULATED_CASES = [table.STOCK[-1], *(table.OURS[i] for i in (6, 7, 15, -2)), *(table.GUARDED[i] for i in (3, 8, 16))]


@pytest.mark.parametrize("case", table.STOCK + table.OURS + table.GUARDED if ON_GPU else EMULATED_CASES, ids=str)
def test_the_kernels_match_the_formula_and_the_cpu(case, gpu):
    weights, gradients = table.stream(sparse=table.SPARSE)
    if case.guards:
        table.spoil(case, gradients)
    dtypes = ["float64" if case in table.STOCK else "float32"] * 5
    variables, optimizer, reference = table.train(case, weights, gradients, dtypes)
    with gpu():
        expected, on_cpu, _ = table.train(case, weights, gradients, dtypes)
    assert (optimizer.lowering, on_cpu.lowering) == ("native-cuda", "native-cpu")
    assert_close(variables, reference.weights)
    assert_close(variables, snapshot(expected), 2e-6, 1e-12)


def test_half_precision_gives_the_bits_that_the_cpu_does(gpu):
    def train():
        weights, gradients = table.stream([(4099,), (4099,), (12, 3)], [2], steps=3)
        case = table.Case("Adam", {**table.RATE, "slot_dtype": "bfloat16", "bias_correction": False})
        variables, optimizer, _ = table.train(case, weights, gradients, ["float16", "bfloat16", "bfloat16"])
        return optimizer.lowering, [array.astype("float32") for array in snapshot(variables + optimizer.variables)]

    with gpu():
        other_name, on_cpu = train()
    name, on_gpu = train()
    assert (name, other_name) == ("native-cuda", "native-cpu")
    assert_same_bits(on_gpu, on_cpu)


def test_one_byte_slots_give_the_bits_that_the_cpu_does(gpu):
    with gpu():
        other_name, on_cpu = exact_run()
    name, on_gpu = exact_run()
    assert (name, other_name) == ("native-cuda", "native-cpu")
    assert_same_bits(on_gpu, on_cpu)


CLIPPED = table.Case("SGD", {"learning_rate": 0.5, "clipnorm": 1.0})


def test_many_tensors_of_every_length_share_few_launches(gpu):
    shapes = [(0,), (), (4096,), (4097,), (3, 5000), (0, 3), *((size,) for size in range(1, 145))]
    before = ON_GPU or cuda_emulator.number("launches").value
    variables, _, reference = table.train(CLIPPED, *table.stream(shapes, steps=1), FLOAT32)
    assert_close(variables, reference.weights)
    # 71 tensors fit in a launch. Each pass prepares once, and a norm is finished for each launch.
    assert ON_GPU or cuda_emulator.number("launches").value - before == (1 + 2 * 3) + (1 + 3)


def test_tensors_that_are_not_aligned(gpu):
    memory, w = keras.ops.ones(5003), variable(np.zeros(5000))
    w.value.data = memory[1:-2]
    CLIPPED.optimizer([w]).apply([(2 * keras.ops.ones(5003))[3:]], [w])
    np.testing.assert_allclose(memory.cpu(), [1, *[1 - 0.5 / 5000**0.5] * 5000, 1, 1], rtol=1e-6)


@pytest.mark.parametrize("count", [0, 1, 32, 33, 1024, 1025, 2500])
def test_frequent_rows_are_summed_and_bad_ones_dropped(count, gpu):
    random = np.random.default_rng(count)
    indices = random.choice([-7, 0, 2, 3, 5, 2**40], count, p=[0.02, 0.05, 0.8, 0.09, 0.02, 0.02])
    values, w = random.integers(-8, 9, (count, 3)), variable(np.zeros((5, 3)))
    apply(ox.SGD(1), [Sparse(indices, values)], [w])
    valid = (indices >= 0) & (indices < 5)
    assert_same_bits(snapshot([w]), [0 - Sparse(indices[valid], values[valid]).dense((5, 3)).astype("float32")])


def run_program(program, columns, gradients, visit=Visit.DENSE):
    """Runs it natively on each variable's columns. Returns the norms, as `[norm][variable]`."""
    from keras_optx.frameworks.torch.native import TorchHost

    job, lowering = Job(program, columns, visit), TorchHost().on(columns[0][0].value.device)
    assert lowering.name == "native-cuda"
    runner, tensors = lowering.lower(job), []
    for g, (_, shape, w) in zip(gradients, job.targets, strict=True):
        tensors.append(backend.gradients.standardized(tensor(g, w), shape, w.dtype, w.name))
    with lowering.checked(lowering.admit(tensors, job.targets, [], []), job.targets) as checked:
        return np.array([norm.tolist() for norm in runner(checked, [])])


def shifted(values, offset):
    """A variable that starts `offset` numbers into memory of ones, and that memory."""
    w, memory = variable(values), keras.ops.convert_to_tensor(np.pad(np.ravel(values), (offset, 8), constant_values=1))
    w.value.data = memory[offset:-8].view(w.shape)
    return w, memory


ORDERS = (1.0, 2.0, 6.0, np.inf)
MEASURING = Program("float32", (False,), 0, (Node("column", (), 0),), (), tuple((0, order) for order in ORDERS))


@pytest.mark.parametrize("offset", [0, 1], ids=["vectors", "scalars"])
def test_norms_neither_overflow_nor_underflow(offset, gpu):
    random, limits = np.random.default_rng(0), np.finfo("float32")
    sizes = random.uniform(1, 2, 4200) * random.choice([-1, 1], 4200)
    rising = np.geomspace(1e-37, 1e38, 4200) * sizes
    arrays = [sizes * scale for scale in (0, limits.tiny, 1e-25, 1, 1e25, limits.max / 2)]
    arrays += [rising, rising[::-1], np.r_[np.zeros(99), 1e-37], np.r_[np.inf, rising], np.r_[sizes, -np.inf]]
    arrays += [np.r_[np.nan, rising], np.r_[np.inf, -np.nan, sizes], np.r_[np.inf, sizes, np.nan]]
    arrays = [array.astype("float32") for array in arrays]
    norms = run_program(MEASURING, [[shifted(array, offset)[0]] for array in arrays], arrays)
    expected = [[np.linalg.norm(array.astype("float64"), order) for array in arrays] for order in ORDERS]
    np.testing.assert_allclose(norms, expected, rtol=2e-7)


# `w += g` and the norm of `g`. By rows, it also adds up each row's mean of `g`.
_ADDING = (Node("gradient"), Node("column", (), 0), Node("add", (1, 0)))
_MEANS = (Node("row_mean", (0,)), Node("column", (), 1), Node("add", (4, 3)))
ADDING = Program("float32", (False,), 0, _ADDING, ((0, 2),), ((0, 2.0),))
ADDING_BY_ROWS = Program("float32", (False, True), 0, _ADDING + _MEANS, ((0, 2), (1, 5)), ((0, 2.0),))
# Most take several blocks of threads, and the last has rows that are longer than a block's stretch.
TABLES = [(4200, 1), (1400, 3), (530, 8), (150, 12), (70, 64), (61, 70), (22, 200), (2, 4500)]


def sparse_gradient(random, rows, width):
    """Whole numbers. One row is frequent, the first and the last are listed, and some indices are out of range."""
    bad = [-1, rows, 2**40]
    indices = np.r_[0, rows - 1, random.integers(0, rows, min(rows, 40)), [rows // 2] * min(rows, 300), bad]
    return Sparse(random.permutation(indices), random.integers(-8, 9, (len(indices), width)))


def in_range(gradient, rows):
    valid = (gradient.indices >= 0) & (gradient.indices < rows)
    return Sparse(gradient.indices[valid], gradient.values[valid])


@pytest.mark.parametrize(("visit", "offset"), [(Visit.PADDED, 0), (Visit.PADDED, 1), (Visit.LISTED, 0)])
@pytest.mark.parametrize("program", [ADDING, ADDING_BY_ROWS], ids=["by elements", "by rows"])
def test_tables_of_every_width(program, visit, offset, gpu):
    random = np.random.default_rng(0)
    starts = [random.integers(-8, 9, shape).astype("float32") for shape in TABLES]
    gradients = [sparse_gradient(random, *shape) for shape in TABLES]
    dense = [in_range(g, shape[0]).dense(shape) for g, shape in zip(gradients, TABLES, strict=True)]
    tables, memories = zip(*(shifted(start, offset) for start in starts), strict=True)
    means = [variable(np.ones(rows)) for rows, _ in TABLES]
    columns = [own[: len(program.per_row)] for own in zip(tables, means, strict=True)]
    norms = run_program(program, columns, gradients, visit)
    np.testing.assert_allclose(norms, [[np.linalg.norm(g) for g in dense]], rtol=2e-7)
    for memory, start, g in zip(memories, starts, dense, strict=True):
        np.testing.assert_array_equal(memory.cpu(), np.pad((start + g).ravel(), (offset, 8), constant_values=1))
    if program.works_by_rows:
        assert_close(means, [1 + g.mean(axis=1) for g in dense], 1e-6)


def test_the_norm_of_a_long_row_does_not_drift(gpu):
    g = np.full((1, 100_001), 0.1, "float32")
    norms = run_program(ADDING_BY_ROWS, [[variable(g), variable([0])]], [g])
    np.testing.assert_allclose(norms, [[np.linalg.norm(g.astype("float64"))]], rtol=2e-7)


@pytest.mark.parametrize("lazy", [False, True])
def test_one_byte_tables_of_every_width_give_the_bits_that_the_cpu_does(lazy, gpu):
    shapes = [(70, 8), (70, 30), (70, 64), (20, 70), (23, 192), (20, 200), (9, 600)]

    def train():
        random, tables = np.random.default_rng(0), [variable(np.zeros(shape)) for shape in shapes]
        tables[3:5] = [shifted(np.zeros(shape, "float32"), 1)[0] for shape in shapes[3:5]]
        optimizer = Halving(lazy=lazy, **BYTES)
        for _ in range(2):
            apply(optimizer, [in_range(sparse_gradient(random, *shape), shape[0]) for shape in shapes], tables)
        return optimizer.lowering, snapshot(tables + optimizer.variables)

    with gpu():
        other_name, on_cpu = train()
    name, on_gpu = train()
    assert (name, other_name) == ("native-cuda", "native-cpu")
    assert_same_bits(on_gpu, on_cpu)


def test_it_launches_on_the_current_stream_with_a_module_for_each_context(emulator):
    w, optimizer, loads = variable([0]), ox.SGD(1), []
    for emulator.stream in (0, 1234, 1234, 5678):
        apply(optimizer, [[1]], [w])
        assert (ctypes.c_void_p.in_dll(cuda_emulator.driver(), "emulator_last_stream").value or 0) == emulator.stream
        loads.append(cuda_emulator.number("modules").value)
    assert np.diff(loads).tolist() == [1, 0, 1]


def test_a_failed_launch_is_an_exception(emulator, monkeypatch):
    monkeypatch.setattr(cuda_emulator.number("fails_launches"), "value", 1)
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed: the emulator says no"):
        apply(ox.SGD(1), [[1]], [variable([0])])


def test_the_first_use_check_itself_passes(emulator):
    from keras_optx.commands import check

    before = cuda_emulator.number("launches").value
    try:
        check.main("cpu", "native-cuda")
    finally:
        ox.set_lowering(None)
    assert cuda_emulator.number("launches").value > before


def _falls_back_with_one_warning(message):
    lowerings._failed_devices.clear()
    for expectation in (pytest.warns(UserWarning, match=message), no_warning("portable")):
        w, optimizer = variable([0]), ox.SGD(1)
        with expectation:
            apply(optimizer, [[1]], [w])
        assert (optimizer.lowering, w.numpy()) == ("plain", -1)


@pytest.mark.parametrize(
    ("ending", "message", "runs"),
    [
        (f"print('wrong', file=sys.stderr); sys.exit({verdict.MISMATCH})", "failed their check.*wrong", 1),
        (f"print({verdict.STARTED!r}, flush=True); os.abort()", "ended with status", 2),
        ("sys.exit('The device is busy.')", None, 1),  # The parent has the GPU to itself, and checks.
        ("", None, 1),
    ],
    ids=["a mismatch", "a crash", "no GPU for a child", "a pass"],
)
def test_only_a_comparison_is_remembered_of_the_first_use_check(ending, message, runs, emulator, monkeypatch, tmp_path):
    monkeypatch.delenv(verdict.CHECKING)
    monkeypatch.setattr(keras, "device", lambda name: contextlib.nullcontext())
    monkeypatch.setenv("KERAS_OPTX_LOWERING", "auto")
    monkeypatch.setattr(emulator, "model", str(np.random.default_rng().integers(2**62)))
    code = f"import os, sys; open({str(tmp_path / 'runs')!r}, 'a').write('x'); {ending}"
    monkeypatch.setattr(verdict, "COMMAND", [sys.executable, "-c", code])
    for _ in range(2):
        if message:
            _falls_back_with_one_warning(message)
        else:
            optimizer = ox.SGD(1)
            apply(optimizer, [[1]], [variable([0])])
            assert optimizer.lowering == "native-cuda"
    assert (tmp_path / "runs").read_text() == "x" * runs


def test_a_missing_driver_or_nvrtc_is_named(emulator, monkeypatch):
    monkeypatch.setenv("KERAS_OPTX_LOWERING", "auto")
    monkeypatch.setattr(nvrtc, "_candidates", lambda: ["/no/such/libnvrtc.so"])
    monkeypatch.setattr(nvrtc, "find", nvrtc.find.__wrapped__)
    _falls_back_with_one_warning("NVRTC.*was not found")
    monkeypatch.setattr(nvrtc, "driver_version", lambda: None)
    _falls_back_with_one_warning("CUDA driver")
