"""Dense inputs that optimizers get wrong, and bad arguments."""

import inspect
import math

import keras
import numpy as np
import pytest
from helpers import BACKEND, apply, assert_close, assert_same_bits, has_twin, snapshot, tensor, variable

import keras_optx as ox
from keras_optx.functions.catalogue import BY_NAME

TWINS = [cls for cls in BY_NAME.values() if has_twin(cls.__name__)]


@pytest.mark.parametrize(
    "arguments", [{"global_clipnorm": 1}, {"clipnorm": 1}, {"guards": [ox.guards.ClipNorm(1)]}], ids=str
)
def test_a_norm_does_not_overflow(arguments, lowering):
    w = variable([0, 0])
    apply(ox.SGD(1, **arguments), [[3e20, 4e20]], [w])
    assert_close([w], [[-0.6, -0.8]])


@pytest.mark.parametrize("order", [1, 2, 3, 7.5, 40, math.inf])
@pytest.mark.parametrize("size", [1e-15, 1.0, 1e38])
def test_norms_of_any_order_hold_over_the_range_of_float32(order, size, lowering):
    w, gradient = variable([0, 0, 0]), np.array([0.5, -1.0, 0.0])
    optimizer = ox.SGD(1, guards=[ox.guards.ClipNorm(min(size, 1e30), order)])
    apply(optimizer, [gradient * size], [w])
    scale = min(size, 1e30) / (np.linalg.norm(gradient, order) * size + 1e-6)
    np.testing.assert_allclose(w.numpy(), -gradient * size * min(scale, 1), rtol=1e-4, atol=1e-37)
    assert optimizer.stats()["grad_norm"] == pytest.approx(np.linalg.norm(gradient) * size, rel=1e-5, abs=0)


def test_centered_rmsprop_stays_finite(lowering):
    w, optimizer = variable(np.zeros(64)), ox.RMSprop(1e-3, centered=True)
    for _ in range(400):
        apply(optimizer, [np.linspace(50, 150, 64)], [w])
    assert np.isfinite(w.numpy()).all()


def test_a_wrong_shape_is_named_and_nothing_is_written(lowering):
    variables, optimizer = [variable([1, 1]), variable([1, 1], name="victim")], ox.Adam()
    optimizer.build(variables)
    before = snapshot(variables + optimizer.variables)
    with pytest.raises(ValueError, match=r"victim.*\(1,\).*\(2,\)"):
        apply(optimizer, [[1, 1], [1]], variables)
    assert_same_bits(snapshot(variables + optimizer.variables), before)


@pytest.mark.only("tensorflow")
def test_a_shape_that_is_known_only_at_run_time(lowering):
    import tensorflow as tf

    variables, optimizer = [variable([1, 1], "float64"), variable([1, 1], name="victim")], ox.Adam()
    step = tf.function(
        lambda g: optimizer.apply([tf.ones(2, "float64"), g], variables), input_signature=[tf.TensorSpec([None])]
    )
    step(tf.ones(2))
    before = snapshot(variables + optimizer.variables)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)victim.*\[1\].*\[2\]|\[1\].*\[2\].*victim"):
        step(tf.ones(1))
    assert_same_bits(snapshot(variables + optimizer.variables), before)


@pytest.mark.parametrize("rate", [1, 0, np.float32(0.1), np.array(0.5), lambda: 0.25], ids=range(5))
def test_any_number_is_a_learning_rate(rate):
    w = variable([0])
    apply(ox.SGD(rate), [[1]], [w])
    assert_close([w], [[-(rate() if callable(rate) else rate)]])


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (ox.Adam, {"learning_rate": -1.0}, r"`learning_rate`.*\[0, inf\)"),
        (ox.Adam, {"learning_rate": "0.1"}, "`learning_rate`"),
        (ox.Adam, {"learning_rate": 1e39}, "`learning_rate`"),
        (ox.Adam, {"beta_1": 1.5}, r"`beta_1`.*\[0, 1\)"),
        (ox.Adam, {"beta_2": None}, "`beta_2`"),
        (ox.Adam, {"epsilon": 1e-50}, "`epsilon`.*rounds to 0"),
        (ox.Adam, {"amsgrad": "yes"}, "`amsgrad`"),
        (ox.Adam, {"clipnorm": 1, "clipvalue": 1}, "Only one of"),
        (ox.Adam, {"gradient_accumulation_steps": 1}, "`gradient_accumulation_steps`"),
        (ox.Adam, {"ema_overwrite_frequency": 1.5}, "`ema_overwrite_frequency`"),
        (ox.Adam, {"loss_scale_factor": 0}, "`loss_scale_factor`"),
        (ox.Adam, {"lr": 0.1}, "lr"),
        (ox.AdamW, {"weight_decay": None}, "`weight_decay`"),
        (ox.RMSprop, {"epsilon_mode": "corrected"}, "`epsilon_mode`"),
        (ox.AdaBound, {"gamma": 0}, "`gamma`"),
    ],
)
@pytest.mark.once
def test_a_bad_argument_is_named(cls, arguments, message):
    with pytest.raises(ValueError, match=message):
        cls(**arguments)


@pytest.mark.parametrize("cls", BY_NAME.values())
@pytest.mark.once
def test_no_argument_may_be_nan(cls):
    inner = [ox.Adam()] if issubclass(cls, ox.Wrapper) else []
    optimizer = cls(*inner)
    for name in inspect.signature(cls).parameters.keys() - {"name", "groups", "guards", "optimizer", "kwargs"}:
        with pytest.raises(ValueError, match=f"`{name}`"):
            cls(*inner, **{name: math.nan})
        with pytest.raises(ValueError, match=f"`{name}`"):
            setattr(optimizer, name, math.nan)


@pytest.mark.once
def test_a_variable_given_twice_is_named():
    w = variable([1], name="twin")
    with pytest.raises(ValueError, match="'twin' is given twice"):
        apply(ox.SGD(), [[1], [1]], [w, w])
    assert w.numpy() == 1


@pytest.mark.parametrize("start", [0.0, 1e-4])
def test_adabound_under_a_warm_up_needs_its_base(start, lowering):
    schedule, w = ox.schedules.Warmup(0.01, 3, start), variable([1])
    with pytest.raises(ValueError, match="base_learning_rate"):
        ox.AdaBound(schedule)
    optimizer = ox.AdaBound(schedule, base_learning_rate=0.01)
    for _ in range(5):
        apply(optimizer, [[1]], [w])
    assert 0.9 < w.numpy() < 1


def test_a_value_read_earlier_does_not_change(lowering):
    w, optimizer = variable(np.ones(100)), ox.Adam(0.1)
    apply(optimizer, [np.ones(100)], [w])
    watched = [w, *optimizer.variables]
    # On PyTorch a variable's tensor is the variable, so a value is a copy.
    read = {"tensorflow": lambda x: x.read_value(), "jax": lambda x: x, "torch": lambda x: x.clone()}[BACKEND]
    reads = [read(v.value) for v in watched]
    before = snapshot(watched)
    apply(optimizer, [np.ones(100)], [w])
    assert_same_bits([np.array(keras.ops.convert_to_numpy(read)) for read in reads], before)
    assert (w.numpy() < before[0]).all()


def test_a_gradient_may_be_the_variable_itself(lowering):
    a, b = variable([2.0, 4.0]), variable([1.0, 1.0])
    ox.SGD(0.5).apply([a.value, a], [a, b])
    assert_close([a, b], [[1, 2], [0, -1]])


def test_calls_that_make_no_sense():
    w, optimizer = variable([1]), ox.SGD()
    optimizer.apply([], [])
    with pytest.raises(ValueError, match="already be built"):
        optimizer.apply([tensor([1], w)])
    with pytest.raises(ValueError, match="No gradients"):
        optimizer.apply([None], [w])
    with pytest.raises(ValueError, match="each of 1 variables"):
        optimizer.apply([tensor([1], w)] * 2, [w])
    with pytest.raises(TypeError, match="Keras variables"):
        optimizer.apply([tensor([1], w)], [np.ones(1)])
    with pytest.raises(TypeError, match="must be a list"):
        optimizer.apply([tensor([1], w)], w)
    with pytest.raises(ValueError, match="'whole' is int32"):
        optimizer.build([keras.Variable([1], dtype="int32", trainable=False, name="whole")])
    assert int(optimizer.iterations) == 0


@pytest.mark.parametrize("cls", TWINS)
@pytest.mark.once
def test_arguments_are_those_of_keras_in_order(cls):
    def positional(cls):
        parameters = inspect.signature(cls.__init__).parameters.values()
        by_position = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        return [(p.name, None if p.name == "name" else p.default) for p in by_position]  # Older ones have a name.

    stock = getattr(keras.optimizers, cls.__name__)
    assert positional(cls) == positional(stock)
    values = {"clipvalue": 0.25, "ema_momentum": 0.5, "gradient_accumulation_steps": 3, "name": "mine"}
    arguments = [values.get(name, default) for name, default in positional(stock)[1:]]
    assert (
        cls(*arguments).get_config().items()
        >= {name: pytest.approx(value) for name, value in stock(*arguments).get_config().items()}.items()
    )


def test_alpha_t_and_bounds_describe_the_last_update(lowering):
    w, optimizer = variable([1]), ox.AdaBound(0.01, gamma=0.1)
    for name in ("alpha_t", "bounds"):
        with pytest.raises(RuntimeError, match="none yet"):
            getattr(optimizer, name)
    apply(optimizer, [[1]], [w])
    optimizer.learning_rate = 0.005
    apply(optimizer, [[1]], [w])
    optimizer.learning_rate = 1.0
    assert optimizer.alpha_t == pytest.approx(0.005 * math.sqrt(1 - 0.999**2) / (1 - 0.9**2))
    assert optimizer.bounds == pytest.approx((0.05 * (1 - 1 / 1.2), 0.05 * 6))


def test_a_beta_close_to_one_is_not_rounded_first(lowering):
    w = variable([0])
    apply(ox.Adam(1.0, beta_2=1 - 1e-9, epsilon=0), [[3]], [w])
    assert_close([w], [[-1]], float32=1e-6)


@pytest.mark.once
def test_create_suggests_the_nearest_name():
    optimizer = ox.create("AdaBound", learning_rate=0.5)
    assert type(optimizer) is ox.AdaBound
    assert float(optimizer.learning_rate) == 0.5
    with pytest.raises(ValueError, match="Did you mean 'adamw'"):
        ox.create("adam_w")


@pytest.mark.once
def test_adafactor_says_that_relative_step_changes_nothing_as_in_keras():
    with pytest.warns(UserWarning, match="`relative_step` has no effect"):
        ours = ox.Adafactor(2.0, relative_step=False)
    weights = [variable([1.0, -2.0]) for _ in range(3)]
    stock = [keras.optimizers.Adafactor(2.0, relative_step=flag) for flag in (False, True)]
    for optimizer, w in zip([ours, *stock] * 3, weights * 3, strict=True):
        apply(optimizer, [[0.5, 3.0]], [w])
    assert_close(weights[1:], [weights[0].numpy()] * 2)


@pytest.mark.once
def test_an_update_step_is_refused_rather_than_ignored():
    with pytest.raises(TypeError, match="update_step"):
        type("Mine", (ox.Adam,), {"update_step": lambda *_: None})


@pytest.mark.parametrize("in_graph", [False, True][: 1 + (BACKEND == "tensorflow")])
def test_a_complex_variable_is_a_pair_of_reals(in_graph, lowering):
    def make():
        return ox.Lookahead(ox.AdamW(0.1, 0.5, clipnorm=2.0, use_ema=True, gradient_accumulation_steps=2), 2)

    def step():
        optimizer.apply([keras.ops.convert_to_tensor(np.array([6 + 4j, -1j], "complex64"))], [z])

    if in_graph:
        import tensorflow as tf

        step = tf.function(step)
    z, optimizer = variable([3 + 2j, 1], "complex64"), ox.SGD(0.1)
    step.python_function() if in_graph else step()
    np.testing.assert_allclose(z.numpy(), [2.4 + 1.6j, 1 + 0.1j], rtol=1e-6)
    pairs, optimizer, of_pairs = variable([[2.4, 1.6], [1, 0.1]]), make(), make()
    for _ in range(5):
        step(), apply(of_pairs, [[[6, 4], [0, -1]]], [pairs])
    optimizer.finalize_variable_values([z]), of_pairs.finalize_variable_values([pairs])
    np.testing.assert_allclose(z.numpy(), pairs.numpy() @ [1, 1j], rtol=1e-6)
    assert optimizer.lowering == lowering


def _model_with_a_complex_variable():
    class Size(keras.Layer):
        def build(self, shape):
            self.z = self.add_weight((), lambda shape, dtype: keras.ops.array(np.complex64(3 + 2j)), "complex64")

        def call(self, x):
            return x * (keras.ops.real(self.z.value) ** 2 + keras.ops.imag(self.z.value) ** 2)

    model = keras.Sequential([keras.Input((1,)), Size()])
    model.compile(ox.SGD(0.1), "mae")
    return model


def test_fit_goes_down_for_a_complex_variable():
    model = _model_with_a_complex_variable()
    model.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
    np.testing.assert_allclose(model.weights[0].numpy(), 2.4 + 1.6j, rtol=1e-6)


@pytest.mark.only("jax")
def test_a_train_step_of_the_instance_has_its_complex_gradient_applied_as_it_is():
    def train_step(state, data):
        weights, untrained, of_optimizer, of_metrics = state
        weights, of_optimizer = model.optimizer.stateless_apply(of_optimizer, [2 * weights[0]], weights)
        return {}, (weights, untrained, of_optimizer, of_metrics)

    model = _model_with_a_complex_variable()
    model.train_step = train_step
    model.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
    np.testing.assert_allclose(model.weights[0].numpy(), 2.4 + 1.6j, rtol=1e-6)


def test_minimize_goes_down_for_a_complex_variable():
    z = variable([3 + 2j], "complex64")
    ox.SGD(0.1).minimize(lambda: keras.ops.sum(keras.ops.real(z.value) ** 2 + keras.ops.imag(z.value) ** 2), [z])
    np.testing.assert_allclose(z.numpy(), [2.4 + 1.6j], rtol=1e-6)
    with pytest.raises(NotImplementedError, match="complex"):
        ox.Adafactor().build([z])


@pytest.mark.parametrize("convert", [np.asarray, keras.ops.convert_to_tensor])
def test_a_complex_gradient_for_a_real_variable_is_refused(convert):
    w = variable([1], name="real")
    with pytest.raises(ValueError, match=r"'real'.*complex.*real part"):
        ox.SGD().apply([convert(np.array([1j], "complex64"))], [w])
    assert w.numpy() == 1


@pytest.mark.once
def test_large_seeds_differ_and_scales_that_float32_lacks_are_refused():
    def momentum(seed):
        w, optimizer = variable(np.zeros(64)), ox.SGD(1, 0.5, slot_dtype="bfloat16", seed=seed)
        apply(optimizer, [np.full(64, 1 / 3)], [w])
        return optimizer.variables[2].numpy().astype("float32").tobytes()

    assert len(set(map(momentum, [1_700_000_000, 1_700_000_001, np.uint64(2**64 - 1), 1_700_000_000]))) == 3
    for make in (lambda: ox.SGD(loss_scale_factor=1e-45), lambda: ox.LossScaleOptimizer(ox.SGD(), 1e-45)):
        with pytest.raises(ValueError, match="scale.*range"):
            make()
