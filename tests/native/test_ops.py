"""The native ops of TensorFlow, above all when they are misused."""

import json
import re

import numpy as np
import pytest
from forks import Process
from helpers import WITH_ZIG

from keras_optx.interface import backend
from keras_optx.ir import expression, tracer
from keras_optx.ir.program import Program
from keras_optx.ir.slots import WEIGHT, SlotSpec
from keras_optx.native import toolchain

pytestmark = pytest.mark.only("tensorflow")
in_cpp = pytest.mark.skipif(WITH_ZIG, reason="Zig builds the ops on the C interface.")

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
    from keras_optx.frameworks.tensorflow import op_library

    return op_library.load().ops


def _call(ops, columns, **arguments):
    defaults = {"gradients": [np.ones((3, 2), "float32")], "orders": [], "scalars": [1.0], "program": DESCENT.text}
    ops.OptxPass(columns=[getattr(column, "handle", column) for column in columns], **defaults | arguments)


@in_cpp
def test_the_gpu_kernel_is_registered(ops):
    from tensorflow.python.framework import kernels

    registered = kernels.get_registered_kernels_for_op("OptxPass").kernel
    assert {k.device_type: list(k.host_memory_arg) for k in registered} == {"CPU": [], "GPU": ["columns"]}


def test_the_sort_that_a_gpu_uses_agrees_with_ours(ops):
    indices = np.random.default_rng(0).zipf(1.2, 5000) % 100_000
    arguments = {"table_count": 1, "table_shapes": [[100_000]], "table_names": ["table"]}
    (ours,) = ops.OptxOrderRows(indices=[indices], values=[np.ones(5000)], **arguments)
    for order in (ours, backend.rows.sort(indices)):
        np.testing.assert_array_equal(order, [np.sort(indices), np.argsort(indices, stable=True)])


def test_a_program_that_was_never_traced_here_is_compiled_on_demand(ops):
    import tensorflow as tf

    w = tf.Variable(tf.zeros((3, 2)))
    _call(ops, [w], program=DESCENT.text + " ")
    assert (w.numpy() == -1).all()


@pytest.mark.parametrize("program", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_program_is_an_exception(ops, program):
    import tensorflow as tf

    with pytest.raises(ValueError, match="Malformed program"):
        Program.from_text(program)
    with pytest.raises((tf.errors.InvalidArgumentError, UnicodeDecodeError), match="Malformed program|utf-8"):
        _call(ops, [tf.Variable(tf.zeros((3, 2)))], program=program)


def test_wrong_shapes_types_and_counts_are_exceptions(ops):
    import tensorflow as tf

    w, ones = tf.Variable(tf.zeros((3, 2))), tf.ones((3, 2))
    unset = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=(3, 2), shared_name="never assigned")
    two = {"program": TWO_COLUMNS.text}
    rows = {"gradients": [tf.ones((2, 2))], "visit": "listed"}
    orders = ([[0, 3], [0, 1]], [[-1, 0], [0, 1]], [[1, 0], [0, 1]], [[0, 1], [0, 2]])
    calls = [
        ([w], {"gradients": [tf.ones(6)]}, "Gradient 0 has shape [6]"),
        ([w], {"gradients": [tf.ones((3, 2), "float64")]}, "Gradient 0 has type double"),
        ([w], {"gradients": []}, "but there are 0, 0 and 1"),
        ([w], {"scalars": []}, "but there are 1, 0 and 0"),
        ([w], {"scalars": [tf.ones(1, "float64")], "first": 1}, "A scalar must be one number, or a vector"),
        ([w], {"scalars": [tf.ones((1, 1), "float64")]}, "A scalar must be one number, or a vector"),
        ([w], {"first": -1}, "`first` must not be negative"),
        ([w], {"visit": "marked"}, "needs a per-row `mark_column`"),
        ([w], {"visit": "marked", "mark_column": 70}, "needs a per-row `mark_column`"),
        ([w, w], {"gradients": [ones, ones]}, "The same variable is given twice"),
        ([w, tf.Variable(tf.zeros(5))], {"gradients": [ones, ones]}, "its variable has shape [5]"),
        ([tf.Variable(tf.zeros((3, 2), "int32"))], {}, "variable 0 has type int32"),
        ([tf.stack([w.handle, w.handle])], {}, "packed slots for each of 0 variables"),
        ([w], two, "takes 2 columns for each variable"),
        ([w, tf.Variable(tf.zeros(2))], two, "Column 1 of variable 0 has shape [2]"),
        ([w], rows, "1 orders and 1 scalars, but there are 1, 0 and 1"),
        ([tf.Variable(0.0)], {**rows, "orders": [[[0, 0], [0, 1]]]}, "its variable has shape []"),
        ([w], {**rows, "orders": [[0, 1]]}, "Order 0 must have shape [2, n]"),
        ([w], {**rows, "orders": [[[0], [0]]]}, "Gradient 0 has shape [2,2]"),
        *(([w], {**rows, "orders": [order]}, "Order 0 is unsorted or out of range") for order in orders),
    ]
    for columns, arguments, message in calls:
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
            _call(ops, columns, **arguments)
    lookup = tf.lookup.experimental.MutableHashTable("int64", "int64", 0)
    for handle, kind, message in (
        (unset, tf.errors.NotFoundError, "never assigned"),
        (lookup.resource_handle, tf.errors.InvalidArgumentError, "using the wrong type"),
    ):
        if WITH_ZIG:  # TensorFlow's C interface has one error for both.
            kind, message = tf.errors.OpError, "Invalid variable reference"
        with pytest.raises(kind, match=message):
            _call(ops, [handle])
    assert not w.numpy().any()

    valid = {"indices": [[0]], "values": [[[1.0]]], "table_count": 1, "table_shapes": [[2, 1]], "table_names": ["t"]}
    for change, message in (
        ({"table_count": 2}, "for each of 2 tables"),
        ({"table_names": []}, "a shape and a name for each of 1 tables"),
        ({"table_shapes": [[]]}, "the variable has shape []"),
        ({"table_shapes": [[None, 1]]}, "must be fully known"),
        ({"table_shapes": [[0, 1]]}, "index 0 at position 0, outside [0, 0)"),
        ({"indices": [0]}, "indices of shape []"),
        ({"values": [[1.0]]}, "values of shape [1],"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
            ops.OptxOrderRows(**valid | change)


def test_a_variable_is_copied_only_while_something_else_holds_its_memory(ops):
    import tensorflow as tf

    def address(variable):
        shared = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=tf.float32)
        return np.asarray(memoryview(shared)).ctypes.data

    w = tf.Variable(tf.zeros((3, 2)))
    earlier = w.read_value()
    _call(ops, [w])
    before = address(w)
    _call(ops, [w])
    assert (address(w), earlier.numpy().max(), w.numpy().max()) == (before, 0, -2)


def test_a_table_that_is_gathered_from_is_stepped_also_once_reads_share_its_memory_again(ops):
    import tensorflow as tf

    table = tf.Variable(tf.zeros((3, 2)))
    for step in range(4):
        assert tf.gather(table, [0]).numpy().max() == -2 * step
        _call(ops, [table])
        tf.raw_ops.DisableCopyOnRead(resource=table.handle)  # As saving may.
        earlier = table.read_value()
        _call(ops, [table])
        assert earlier.numpy().max() == -2 * step - 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="given twice"):
        _call(ops, [table, table], gradients=[tf.ones((3, 2))] * 2)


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


@in_cpp
def test_another_tensorflow_or_compiler_builds_its_own_op_library(ops, monkeypatch):
    import tensorflow as tf

    from keras_optx.frameworks.tensorflow import op_library

    assert op_library.cpp_library().cached()
    for name in ("VERSION", "GIT_VERSION"):
        with monkeypatch.context() as patch:
            patch.setattr(tf.version, name, "upgraded")
            assert op_library.cpp_library().cached() is None
    monkeypatch.setattr(op_library, "find_compiler", lambda: toolchain.Compiler(("g++", "-fwrapv")))
    assert op_library.cpp_library().cached() is None


def test_a_gpu_is_checked_under_the_number_that_cuda_gives_it(monkeypatch):
    import tensorflow as tf

    from keras_optx.frameworks.tensorflow.native import cuda_ordinal

    cards = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in (1, 3)]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: cards)
    monkeypatch.setattr(
        tf.config, "get_logical_device_configuration", lambda card: [0, 0] if card is cards[0] else None
    )
    assert list(map(cuda_ordinal, range(3))) == [1, 1, 3]
