"""The native ops when they are misused, and their build when it goes wrong."""

import json
import os
import shutil
import signal
import time

import numpy as np
import pytest
from forks import Process, run_python

from keras_optx.ir import expression, tracer
from keras_optx.ir.program import Program
from keras_optx.ir.slots import WEIGHT, SlotSpec
from keras_optx.native import cache, toolchain

pytestmark = pytest.mark.only("tensorflow")

W, G, ROW = WEIGHT, expression.gradient(), SlotSpec("row", per_row=True)
DESCENT = tracer.trace("float32", {W: expression.stored(W) - expression.scalar("rate") * G}).program
TWO_COLUMNS = tracer.trace("float32", {W: G, ROW: expression.scalar("value")}).program


def _edited(**fields):
    return json.dumps(json.loads(DESCENT.text) | fields)


MALFORMED = [
    "",
    "[" * 100_000,
    "x" * (1 << 21),
    b"\xff\x00",
    _edited(dtype="float; abort()"),
    _edited(per_row=[False] * 65),
    _edited(scalar_count=0),
    _edited(nodes=[["system", [], None]]),
    _edited(nodes=[["constant", [], "abort()"]], writes=[[0, 0]]),
    _edited(nodes=[["column", [], 1]], writes=[[0, 0]]),
    _edited(nodes=[["negative", [0], None]], writes=[[0, 0]]),
    _edited(nodes=[["gradient", [], None]] * 5000),
    _edited(writes=[[1, 0]]),
    _edited(writes=[[0, 99]]),
    _edited(norms=[[0, 0.5]]),
]


@pytest.fixture(scope="module")
def ops():
    from keras_optx.native import tf_library

    return tf_library.load().ops


def _call(ops, columns, **arguments):
    defaults = {"gradients": [np.ones((3, 2), "float32")], "orders": [], "scalars": [1.0], "program": DESCENT.text}
    ops.OptxPass(columns=[getattr(column, "handle", column) for column in columns], **defaults | arguments)


def test_the_gpu_kernel_is_registered(ops):
    from tensorflow.python.framework import kernels

    registered = kernels.get_registered_kernels_for_op("OptxPass").kernel
    assert {k.device_type: list(k.host_memory_arg) for k in registered} == {"CPU": [], "GPU": ["columns"]}


def test_the_sort_that_a_gpu_uses_agrees_with_ours(ops):
    from keras_optx.lowering.tf_native import sort_rows

    indices = np.random.default_rng(0).zipf(1.2, 5000) % 100_000
    arguments = {"table_count": 1, "table_shapes": [[100_000]], "table_names": ["table"]}
    (ours,) = ops.OptxOrderRows(indices=[indices], values=[np.ones(5000)], **arguments)
    for order in (ours, sort_rows(indices)):
        np.testing.assert_array_equal(order, [np.sort(indices), np.argsort(indices, stable=True)])


def test_a_program_that_was_never_traced_here_is_compiled_on_demand(ops):
    import tensorflow as tf

    w = tf.Variable(tf.zeros((3, 2)))
    _call(ops, [w], program=DESCENT.text + " ")
    assert (w.numpy() == -1).all()


@pytest.mark.parametrize("program", MALFORMED, ids=range(len(MALFORMED)))
def test_t3_a_malformed_program_is_an_exception(ops, program):
    import tensorflow as tf

    with pytest.raises(ValueError, match="Malformed program"):
        Program.from_text(program)
    with pytest.raises((tf.errors.InvalidArgumentError, UnicodeDecodeError), match="Malformed program|utf-8"):
        _call(ops, [tf.Variable(tf.zeros((3, 2)))], program=program)


def test_t3_wrong_shapes_types_and_counts_are_exceptions(ops):
    import tensorflow as tf

    w, ones = tf.Variable(tf.zeros((3, 2))), tf.ones((3, 2))
    unset = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=(3, 2), shared_name="never assigned")
    two = {"program": TWO_COLUMNS.text}
    rows = {"gradients": [tf.ones((2, 2))], "visit": "listed"}
    calls = [
        ([w], {"gradients": [tf.ones(6)]}),
        ([w], {"gradients": [tf.ones((3, 2), "float64")]}),
        ([w], {"gradients": []}),
        ([w], {"scalars": []}),
        ([w], {"scalars": [tf.ones(1, "float64")], "first": 1}),
        ([w], {"scalars": [tf.ones((1, 1), "float64")]}),
        ([w], {"first": -1}),
        ([w], {"visit": "marked"}),
        ([w], {"visit": "marked", "mark_column": 70}),
        ([w, w], {"gradients": [ones, ones]}),
        ([w, tf.Variable(tf.zeros(5))], {"gradients": [ones, ones]}),
        ([tf.Variable(tf.zeros((3, 2), "int32"))], {}),
        ([unset], {}),
        ([tf.stack([w.handle, w.handle])], {}),
        ([tf.lookup.experimental.MutableHashTable("int64", "int64", 0).resource_handle], {}),
        ([w], two),
        ([w, tf.Variable(tf.zeros(2))], two),
        ([w], rows),
        ([tf.Variable(0.0)], {**rows, "orders": [[[0, 0], [0, 1]]]}),
        *(
            ([w], {**rows, "orders": [order]})
            for order in ([0, 1], [[0, 3], [0, 1]], [[-1, 0], [0, 1]], [[1, 0], [0, 1]], [[0, 1], [0, 2]], [[0], [0]])
        ),
    ]
    for columns, arguments in calls:
        with pytest.raises(tf.errors.OpError):
            _call(ops, columns, **arguments)
    assert not w.numpy().any()

    valid = {"indices": [[0]], "values": [[[1.0]]], "table_count": 1, "table_shapes": [[2, 1]], "table_names": ["t"]}
    for change in (
        {"table_count": 2},
        {"table_names": []},
        {"table_shapes": [[]]},
        {"table_shapes": [[None, 1]]},
        {"table_shapes": [[0, 1]]},
        {"indices": [0]},
        {"values": [[1.0]]},
    ):
        with pytest.raises(tf.errors.OpError):
            ops.OptxOrderRows(**valid | change)


TRAIN = """
    import warnings, keras, keras_optx as ox
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for optimizer in (ox.SGD(0.5), ox.SGD(0.5, momentum=0.5)):
            w = keras.Variable([1.0])
            optimizer.apply([keras.ops.ones(1)], [w])
            assert w.numpy() == 0.5
    print(optimizer.lowering, *(str(warning.message) for warning in caught if "keras-optx" in str(warning.message)))
"""


@pytest.mark.parametrize("compiler", ["/no/such/compiler", "false"])
def test_t1_without_a_compiler_it_trains_and_warns_once(compiler, tmp_path):
    output = run_python(TRAIN, CXX=compiler, KERAS_OPTX_CACHE=tmp_path, KERAS_OPTX_LOWERING="auto")
    assert output.startswith("xla ")
    assert output.count("portable lowering") == output.count("apt-get install g++") == 1


# The rest use a tiny library, since the cache treats all alike.


def _library(number=42):
    source = f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {number}; }}'
    return cache.Library("answer", source, toolchain.find_compiler(), [], [])


def _answer(library):
    import ctypes

    # A copy, because a path is loaded only once.
    path = library.build()
    return ctypes.CDLL(shutil.copy(path, path.with_name(f"copy-{time.monotonic_ns()}"))).answer()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    root = tmp_path / "a cache; with $(odd) 'text'"
    monkeypatch.setenv("KERAS_OPTX_CACHE", str(root))
    return root / "libraries"


def test_t1_a_truncated_or_foreign_library_is_rebuilt(folder):
    library = _library()
    path = library.build()
    assert folder.stat().st_mode & 0o777 == 0o700
    for content in (path.read_bytes()[:5000], b"", _library(7).build().read_bytes()):
        path.write_bytes(content)
        assert library.cached() is None
        assert _answer(library) == 42


def test_t1_a_cache_that_cannot_be_written_or_trusted_is_left_alone(folder):
    folder.parent.write_text("A file in the folder's place stops even root.")
    assert _answer(_library()) == 42
    folder.parent.unlink()
    assert _library().build().parent == folder
    folder.chmod(0o777)
    assert _library().build().parent != folder


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_t2_an_interrupted_build_leaves_nothing_that_is_loaded(how, folder, tmp_path):
    compiler = tmp_path / "stalling-compiler"
    compiler.write_text(f'#!/bin/sh\necho half > "$3"\ntouch "{tmp_path}/started"\nsleep 60\n')
    compiler.chmod(0o755)
    code = "import signal, test_native; signal.signal(2, signal.default_int_handler); test_native._library().build()"
    process = Process(code, CXX=compiler)
    deadline = time.monotonic() + 120
    while not (tmp_path / "started").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(process.pid, how)
    errors = process.communicate(timeout=60)[1]
    assert ("KeyboardInterrupt" in errors) == (how == signal.SIGINT)
    assert _library().cached() is None
    assert _answer(_library()) == 42
    assert not list(folder.glob("*.building-*"))


def test_results_do_not_depend_on_the_number_of_threads():
    code = """
        import hashlib, sys, tensorflow as tf
        tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
        import table
        weights, gradients = table.stream([(400_000,), (4000, 50)], steps=2)
        for step in gradients:
            step[1] = table.Sparse(table.np.arange(4000) ** 2 % 997, step[1])
        case = table.Case("Adam", {"global_clipnorm": 1, "slot_dtype": "bfloat16"})
        variables, optimizer, _ = table.train(case, weights, gradients, ["float32"] * 2)
        print(optimizer.lowering, optimizer.stats(), [hashlib.sha256(v.numpy()).hexdigest() for v in variables])
    """
    one, five = map(Process.finish, [Process(code, threads, KERAS_OPTX_LOWERING="native") for threads in (1, 5)])
    assert one == five
    assert one.startswith("native-cpu")


def test_another_tensorflow_or_compiler_builds_its_own_op_library(ops, monkeypatch):
    import tensorflow as tf

    from keras_optx.native import tf_library

    assert tf_library.library().cached()
    for name in ("VERSION", "GIT_VERSION"):
        with monkeypatch.context() as patch:
            patch.setattr(tf.version, name, "upgraded")
            assert tf_library.library().cached() is None
    monkeypatch.setattr(tf_library, "find_compiler", lambda: toolchain.Compiler(("g++", "-fwrapv")))
    assert tf_library.library().cached() is None


def test_where_there_is_no_native_build_it_falls_back_and_touches_no_cache(tmp_path):
    like_windows = """
    import os, sys, filelock, platformdirs
    sys.platform = "win32"
    del os.geteuid, os.register_at_fork
    """
    output = run_python(like_windows + TRAIN, KERAS_OPTX_CACHE=tmp_path, KERAS_OPTX_LOWERING="auto")
    assert output.startswith("xla ")
    assert output.count("Linux alone, and this is win32") == 1
    assert not list(tmp_path.iterdir())
