"""Our kernels inside XLA programs. On JAX, every test of the native lowering is one too."""

import ctypes
import functools
import itertools
import re
import sys

import cuda_emulator
import keras
import numpy as np
import pytest
import table
from forks import TRAIN, run_python
from helpers import (
    BACKEND,
    NATIVE,
    ON_GPU,
    Sparse,
    apply,
    assert_close,
    assert_same_bits,
    needs_xla_calls,
    snapshot,
    tensor,
    variable,
    with_cxx,
)

import keras_optx as ox
from keras_optx.lowering import xla_native

pytestmark = [pytest.mark.only("tensorflow", "jax"), needs_xla_calls, pytest.mark.filterwarnings("ignore:.*lazy group")]
on_jax, on_tensorflow = pytest.mark.only("jax"), pytest.mark.only("tensorflow")
on_a_cpu = pytest.mark.skipif(ON_GPU, reason="There `auto` makes no custom call.")
FLOAT32 = itertools.repeat("float32")


@pytest.fixture
def jitted_apply(native, monkeypatch):
    """`helpers.apply`, under XLA."""
    if BACKEND == "jax":
        return apply
    import tensorflow as tf

    @functools.cache
    def function_of(optimizer):
        return tf.function(
            lambda gradients: optimizer.apply(gradients), jit_compile=True, autograph=False, reduce_retracing=True
        )

    def run(optimizer, gradients, variables):
        optimizer.built or optimizer.build(variables)
        function_of(optimizer)(list(map(tensor, gradients, variables)))

    monkeypatch.setattr(table, "apply", run)
    return run


@on_tensorflow
@pytest.mark.sampled(7)
@pytest.mark.parametrize("case", table.STOCK + table.OURS + table.GUARDED, ids=str)
def test_the_table_under_jit_compile(case, jitted_apply):
    weights, gradients = table.stream(sparse=table.SPARSE)
    if case.guards:
        table.spoil(case, gradients)
    variables, optimizer, reference = table.train(case, weights, gradients, FLOAT32)
    assert optimizer.lowering == NATIVE
    assert_close(variables, reference.weights)


def test_many_variables_are_split_among_calls(jitted_apply, monkeypatch):
    monkeypatch.setattr(xla_native, "_OPERANDS_PER_CALL", 6)
    case = table.Case("Adam", {**table.RATE, "clipnorm": 0.5}, groups=(([1, 4], {"beta_1": 0.5}), ([2], {"l2": 0.1})))
    weights, gradients = table.stream([(3,), (2, 2), (), (0, 2), (5,), (1,), (7,)], steps=2)
    variables, _, reference = table.train(case, weights, gradients, FLOAT32)
    assert_close(variables, reference.weights)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_bad_row_is_dropped(lazy, jitted_apply):
    w, optimizer = variable(np.zeros((3, 1))), ox.SGD(1, momentum=0.5, clipnorm=1, lazy=lazy)
    jitted_apply(optimizer, [Sparse([-1, 1, 3, 2**30, 7], [9, 2, 9, 9, np.nan])], [w])
    assert_close([w], [[[0], [-1], [0]]])


@on_tensorflow
@on_a_cpu
@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decompositions_under_jit_compile_are_ours(dtype, native):
    import tensorflow as tf

    x = np.random.default_rng(0).normal(size=(3, 9, 9)).astype(dtype)
    x[2, 0, 0] = np.nan
    function = tf.function(
        lambda x: (*ox.stacks.eigh(x @ tf.transpose(x, (0, 2, 1))), ox.stacks.orthonormal(x)), jit_compile=True
    )
    values, vectors, q = (part.numpy() for part in function(tf.constant(x)))
    assert function.experimental_get_compiler_ir(tf.constant(x))().count('"keras_optx_decompose"') == 2
    wanted = np.linalg.eigh(x[:2] @ x[:2].swapaxes(1, 2))
    np.testing.assert_allclose(values[:2, 0], wanted[0], atol=1e-4)
    np.testing.assert_allclose(abs(vectors[:2]), abs(wanted[1]), atol=1e-3)
    np.testing.assert_allclose(abs(q[:2]), abs(np.linalg.qr(x[:2])[0]), atol=1e-5)
    assert np.isnan(values[2]).all()


def _recommender(optimizer):
    layers = [keras.layers.Embedding(50_021, 8), keras.layers.Flatten(), keras.layers.Dense(16), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile(optimizer, "mse", jit_compile=True)
    model.optimizer.build(model.trainable_variables)
    return model


def _compiled_train_step(model):
    data = keras.ops.zeros((4, 3), "int32"), keras.ops.zeros((4, 1))
    model.train_on_batch(*data)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        step = tf.function(model.train_step, jit_compile=True)
        return step.experimental_get_compiler_ir(data)(stage="optimized_hlo")
    import jax

    parts = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables, model.metrics_variables
    state = tuple([v.value for v in part] for part in parts)
    with ox.sparse_gradients(model):
        return jax.jit(model.train_step, donate_argnums=0).lower(state, data).compile().as_text()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ox.Adam(global_clipnorm=1.0, use_ema=True),
        lambda: ox.LazyAdam(gradient_accumulation_steps=2),
        lambda: ox.LossScaleOptimizer(ox.LazyAdam()),
    ],
    ids=["clipped", "accumulated", "scaled"],
)
def test_fit_neither_copies_a_table_nor_makes_its_gradient(make, native):
    program = _compiled_train_step(_recommender(make()))
    assert 'custom_call_target="keras_optx_pass"' in program
    if BACKEND == "tensorflow" and sys.modules["tensorflow"].__version__.startswith("2.20."):
        # A branch that changes nothing copies each buffer onto itself, which takes no time.
        program = re.sub(r"(?ms)^%cond\w*_false_.*?^}", "", program)
    makers = set(re.findall(r"= f32\[50021,8\]\S* ([\w-]+)\(", program))
    assert makers <= {"parameter", "get-tuple-element"}


@on_tensorflow
@on_a_cpu
def test_rows_whose_number_is_known_only_when_the_step_runs():
    import tensorflow as tf

    w, optimizer = variable(np.zeros((5, 1))), ox.SGD(1, momentum=0.5, lazy=True)

    @tf.function(jit_compile=True)
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(w, tf.unique(ids).y))
        optimizer.apply(tape.gradient(loss, [w]), [w])

    step(tf.constant([0, 3, 3, 1])), step(tf.constant([4, 4, 3, 3]))
    assert_close([w], [np.array([[-1], [-1], [0], [-2.5], [-1]])])


@on_tensorflow
@on_a_cpu
def test_a_saved_step_is_portable_unless_it_was_traced_before(tmp_path):
    import tensorflow as tf

    for name in ("traced by saving", "traced before"):
        module = tf.Module()
        module.w, module.optimizer = tf.Variable([1.0]), ox.SGD(0.25, momentum=0.5)
        module.optimizer.build([module.w])
        step = functools.partial(lambda m, g: m.optimizer.apply([g], [m.w]), module)
        module.step = tf.function(step, jit_compile=True, input_signature=[tf.TensorSpec([1])])
        name == "traced before" and module.step.get_concrete_function()
        tf.saved_model.save(module, str(tmp_path / name))
    code = """
        import sys, tensorflow as tf, keras_optx
        for path in sys.argv[1:]:
            module = tf.saved_model.load(path)
            module.step(tf.ones(1)), module.step(tf.ones(1))
            print(module.w.numpy())
            keras_optx.load_ops()
    """
    assert run_python(code, tmp_path / "traced by saving", tmp_path / "traced before") == "[0.375]\n" * 2


def _stateless_step():
    w, optimizer = variable([1.0, 2.0]), ox.SGD(0.25, momentum=0.5, global_clipnorm=100.0)
    optimizer.build([w])
    state = [v.value for v in optimizer.variables]
    return optimizer, lambda value: optimizer.stateless_apply(state, [value * value], [value])[0][0]


@on_jax
@on_a_cpu
@pytest.mark.parametrize("how", ["jit", "vmap", "grad", "export", "disable_jit", "shard_map"])
def test_transformations_take_the_portable_step_where_they_must(how):
    import jax
    import jax.export

    (optimizer, step), x = _stateless_step(), jax.numpy.array([1.0, 2.0])
    expected = x - 0.25 * x * x
    if how == "vmap":
        actual = jax.vmap(step)(jax.numpy.stack([x * 0, x]))[1]
    elif how == "grad":
        actual, expected = jax.grad(lambda x: step(x).sum())(x), 1 - 0.5 * x
    elif how == "export":
        actual = jax.export.export(jax.jit(step))(x).call(x)
    elif how == "disable_jit":
        with jax.disable_jit():
            actual = step(x)
    elif how == "shard_map":
        if not hasattr(jax, "shard_map"):
            pytest.skip("This JAX has none.")
        whole = jax.sharding.PartitionSpec()
        actual = jax.shard_map(step, mesh=jax.sharding.Mesh(jax.devices(), "a"), in_specs=whole, out_specs=whole)(x)
    else:
        actual = jax.jit(step)(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert optimizer.lowering == (NATIVE if how == "jit" else "xla")


@on_jax
def test_the_mode_native_raises_there(native):
    import jax

    with pytest.raises(ox.NativeUnavailableError, match="vmap"):
        jax.vmap(_stateless_step()[1])(keras.ops.ones((3, 2)))


@on_jax
def test_an_eager_step_writes_slots_in_place_and_spares_what_others_hold(lowering):
    w, optimizer = variable(np.zeros(1 << 16)), ox.SGD(1, momentum=0.5)
    apply(optimizer, [np.ones(1 << 16)], [w])
    slot = optimizer.variables[2]
    for hold in (lambda x: x, np.asarray, keras.ops.convert_to_numpy):
        before, held = snapshot([w, slot]), [hold(w.value), hold(slot.value)]
        apply(optimizer, [np.ones(1 << 16)], [w])
        assert_same_bits(list(map(np.asarray, held)), before)
    address = slot.value.unsafe_buffer_pointer()
    apply(optimizer, [np.ones(1 << 16)], [w])
    assert slot.value.unsafe_buffer_pointer() == address
    assert_close([slot], [np.full(1 << 16, 1.9375)])


@on_jax
def test_the_count_of_references_tells_whether_a_caller_holds_a_slot():
    """Python 3.14 counts fewer references than earlier versions, and a later one may change that again."""
    from keras_optx.frameworks.jax.steps import _for_donation

    slot = variable(np.zeros(4))
    address = slot.value.unsafe_buffer_pointer()
    assert _for_donation(slot).unsafe_buffer_pointer() == address
    held = slot.value
    assert _for_donation(slot).unsafe_buffer_pointer() != held.unsafe_buffer_pointer() == address
    del held
    assert _for_donation(slot).unsafe_buffer_pointer() == address


@pytest.mark.exhaustive
@on_jax
@on_a_cpu
def test_the_persistent_cache_serves_a_second_process(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    entries = []
    for _ in range(2):
        assert run_python(TRAIN, cold=True, **cache) == "native-cpu\n"
        entries.append(sorted(tmp_path.glob("*optimizer_step*")))
    assert entries[0] == entries[1] != []


@on_jax
@on_a_cpu
@with_cxx
def test_a_missing_compiler():
    assert re.match(r"xla keras-optx cannot use its own kernels.*`false` failed", run_python(TRAIN, CXX="false"))


@on_jax
@on_a_cpu
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda call: call._replace(operands=[*call.operands[:-1], call.operands[-1][:1]]), "A gradient has another"),
        (lambda call: call._replace(operands=call.operands[:-1]), "not those of the program"),
        (lambda call: call._replace(aliased=[]), "result is missing"),
        (lambda call: call._replace(norms_shape=(1, 2)), "norms do not fit"),
        (lambda call: call._replace(attributes={**call.attributes, "first": 1}), "entry for each variable"),
        (lambda call: call._replace(attributes={**call.attributes, "visit": 3}), "marked visit"),
        (lambda call: call._replace(attributes={**call.attributes, "waits": 99}), "not those of the program"),
        (lambda call: call._replace(attributes={**call.attributes, "program": "{}"}), "program"),
    ],
)
def test_a_malformed_call_is_an_error(damage, message, native, monkeypatch):
    import jax

    from keras_optx.frameworks.jax.native import JaxLowering

    def emit(self, call):
        norms = original(self, damage(call))[0]
        return [norms, *(call.operands[i] + norms.sum().astype("float32") for i in call.aliased)]

    original, w = JaxLowering.emit, variable([1, 2])
    monkeypatch.setattr(JaxLowering, "emit", emit)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"keras-optx: .*{message}"):
        apply(ox.SGD(), [[1, 1]], [w])
        w.numpy()


@on_jax
@pytest.mark.skipif(ON_GPU, reason="There the other tests run on the device.")
@pytest.mark.skipif(sys.platform != "linux", reason="The emulator is for Linux.")
def test_the_call_launches_our_cuda_kernels_on_its_stream(native, monkeypatch):
    cuda_emulator.install_on_jax(monkeypatch)
    case = table.Case("Adagrad", {**table.RATE, "global_clipnorm": 1.0}, groups=(([table.SPARSE[0]], {"lazy": True}),))
    variables, optimizer, reference = table.train(case, *table.stream(sparse=table.SPARSE, steps=2), FLOAT32)
    assert_close(variables, reference.weights)
    assert optimizer.lowering == "native-cuda"
    assert ctypes.c_void_p.in_dll(cuda_emulator.driver(), "emulator_last_stream").value == 4321
