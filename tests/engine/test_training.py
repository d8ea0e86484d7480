"""`fit` and custom train steps, against stock Keras."""

import keras
import numpy as np
import pytest
import table
from helpers import (
    BACKEND,
    HAS_XLA_CALLS,
    KERAS_VERSION,
    NATIVE,
    ON_GPU,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    inner_of,
    needs_xla_calls,
    policy,
    small_data,
    small_model,
    snapshot,
    tensor,
    variable,
)

import keras_optx as ox

on_tensorflow = pytest.mark.only("tensorflow")


def both(train, tolerance=1e-4):
    """Runs `train(library)`, which returns a model, with ours and with Keras's. Returns our model."""
    ours, theirs = train(ox), train(keras.optimizers)
    assert_close(ours.weights, snapshot(theirs.weights), tolerance)
    assert not np.allclose(ours.weights[0].numpy(), small_model().weights[0].numpy())
    return ours


def fitted(optimizer, model=None, epochs=2, fit_arguments=None, **arguments):
    model = model or small_model()
    model.compile(optimizer, "mse", **{"jit_compile": BACKEND == "jax"} | arguments)
    fit(model, epochs, **(fit_arguments or {}))
    return model


@pytest.mark.parametrize(
    "arguments", [{"run_eagerly": True}, {"jit_compile": False}, {"steps_per_execution": 2}], ids=str
)
def test_fit(arguments, lowering):
    if "steps_per_execution" in arguments and BACKEND == "torch" and KERAS_VERSION < (3, 16):
        pytest.skip("This Keras takes one step at a time on PyTorch.")

    def train(library):
        schedule = keras.optimizers.schedules.CosineDecay(0.05, 10)
        optimizer = library.AdamW(schedule, 0.5, global_clipnorm=0.5, use_ema=True, ema_momentum=0.5)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return fitted(optimizer, **arguments)

    assert both(train).optimizer.lowering == lowering


@pytest.mark.only("tensorflow", "jax")
@pytest.mark.parametrize("steps_per_execution", [1, 2])
@pytest.mark.sampled(2)
@needs_xla_calls
def test_fit_under_xla(steps_per_execution, lowering):
    def train(library):
        optimizer = library.Adam(0.05, clipnorm=0.5, gradient_accumulation_steps=2)
        return fitted(optimizer, jit_compile=True, steps_per_execution=steps_per_execution)

    assert both(train).optimizer.lowering == lowering


@pytest.mark.skipif(ON_GPU and BACKEND == "jax", reason="There it has to be asked for.")
def test_native_is_the_default(monkeypatch):
    monkeypatch.delenv("KERAS_OPTX_LOWERING", raising=False)
    assert ox.SGD().lowering is None
    assert fitted(ox.SGD()).optimizer.lowering == NATIVE


@pytest.mark.once
def test_an_unknown_lowering_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="`mode`"):
        ox.set_lowering("fast")
    monkeypatch.setenv("KERAS_OPTX_LOWERING", "fast")
    with pytest.raises(ValueError, match="KERAS_OPTX_LOWERING"):
        apply(ox.SGD(), [[1]], [variable([1])])


@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(name, lowering):
    with policy(name):
        model = both(lambda library: fitted(library.SGD(0.05, momentum=0.5), epochs=4), tolerance=3e-3)
    assert inner_of(model.optimizer).lowering == lowering


def test_our_loss_scaling_follows_that_of_keras(lowering):
    def train(library):
        return fitted(library.LossScaleOptimizer(library.SGD(0.05), 2.0**18, dynamic_growth_steps=2), epochs=5)

    with policy("mixed_float16"):
        ours, theirs = train(ox), train(keras.optimizers)
    assert type(ours.optimizer) is ox.LossScaleOptimizer
    assert ours.optimizer.lowering == lowering
    assert 0 < int(ours.optimizer.iterations) == int(theirs.optimizer.iterations) < 15
    assert float(ours.optimizer.dynamic_scale) == float(theirs.optimizer.dynamic_scale)
    assert_close(ours.weights, snapshot(theirs.weights), 3e-3)


def test_our_loss_scaling_offers_the_inner_interface():
    inner = ox.AdamW(0.5, groups=[ox.Group("w", name="only")], use_ema=True)
    optimizer, w = ox.LossScaleOptimizer(inner, initial_scale=4), variable([1.0], name="w")
    optimizer.weight_decay, optimizer.learning_rate = 0.0, 0.25
    assert (inner.weight_decay, optimizer.use_ema, optimizer.groups["only"].beta_1) == (0.0, True, 0.9)
    optimizer.minimize(lambda: keras.ops.sum(w * 3), [w])
    assert_close([w], [[0.75]])
    assert optimizer.state_dict()["loss_scale"] == {"scale": 4, "steps": 1}
    with pytest.raises(TypeError, match="inner_optimizer"):
        ox.LossScaleOptimizer(keras.optimizers.Adam())


def test_learning_rate_callbacks(lowering):
    def train(library):
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.5),
            keras.callbacks.ReduceLROnPlateau("loss", factor=0.25, patience=0, min_delta=10),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: rate.assign(rate * 0.9)),
        ]
        optimizer = library.RMSprop(0.02)
        rate = optimizer.learning_rate
        return fitted(optimizer, epochs=3, fit_arguments={"callbacks": callbacks})

    both(train)


def test_a_callable_is_asked_on_every_eager_step(lowering):
    rates, w = iter([1.0, 0.5]), variable([0])
    optimizer = ox.SGD(lambda: next(rates))
    for _ in range(2):
        apply(optimizer, [[1]], [w])
    assert_close([w], [[-1.5]])


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_swap_ema_weights(swap_on_epoch, lowering):
    losses = []

    def train(library):
        model = small_model()
        model.compile(library.SGD(0.1, use_ema=True, ema_momentum=0.7), "mse")
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch)
        losses.append(fit(model, 2, validation_data=small_data(), callbacks=[swap]).history["val_loss"])
        return model

    both(train)
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.skipif(KERAS_VERSION < (3, 15), reason="It is refused there.")
def test_swap_ema_weights_leaves_a_group_without_an_average_alone():
    model, seen = small_model(), []
    model.compile(ox.SGD(0.1, use_ema=True, groups=[ox.Group("low", use_ema=False)]), "mse")

    class Look(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            seen.append(snapshot(self.model.weights))

    fit(model, validation_data=small_data(), callbacks=[Look(), keras.callbacks.SwapEMAWeights(), Look()])
    assert [np.array_equal(a, b) for a, b in zip(*seen, strict=True)] == [True] * 2 + [False] * 4


@pytest.mark.once
def test_swap_ema_weights_is_refused_before_it_rounds_an_average():
    with policy("bfloat16"):
        (model := small_model()).compile(ox.SGD(0.1, use_ema=True), "mse")
    with pytest.raises(NotImplementedError, match="round the average.*bfloat16.*UseAverage"):
        fit(model, validation_data=small_data(), callbacks=[keras.callbacks.SwapEMAWeights()])


def test_constraints_and_exclusions_by_list(lowering):
    def train(library):
        model, optimizer = small_model(), library.AdamW(0.05, 1.0)
        model.weights[0].constraint = keras.constraints.MaxNorm(0.5)
        optimizer.exclude_from_weight_decay([model.weights[2]])
        return fitted(optimizer, model)

    both(train)


def test_a_constraint_waits_for_an_update(lowering):
    w, optimizer = variable([-1, 1]), ox.SGD(1, gradient_accumulation_steps=2, guards=[ox.guards.SkipNonFinite()])
    w.constraint = keras.constraints.NonNeg()
    for gradient in (1, np.nan, 0.5):
        apply(optimizer, [[gradient] * 2], [w])
        assert_close([w], [[-1, 1]])
    apply(optimizer, [[0.5] * 2], [w])
    assert_close([w], [[0, 0.5]])


@pytest.mark.parametrize("steps", [None, 2])
def test_overwrite_with_gradient(steps, lowering):
    results = []
    for library in (ox, keras.optimizers):
        variables = [variable([1, 2]), variable([3, 4])]
        variables[0].overwrite_with_gradient = True
        optimizer = library.AdamW(0.1, global_clipnorm=1.0, loss_scale_factor=2.0, gradient_accumulation_steps=steps)
        for gradient in ([50, 1], [2, 60], [7, 8], [9, 1], [5, 5]):
            apply(optimizer, [gradient, gradient[::-1]], variables)
        results.append(variables)
    assert_close(results[0], snapshot(results[1]))


@pytest.mark.skipif(not hasattr(ox, "MultiOptimizer"), reason="This Keras has none.")
def test_multi_optimizer(lowering, tmp_path):
    def train(library):
        choice = keras.optimizers.OptimizerMap(library.Adam(0.05), {".*head.*": library.SGD(0.1, 0.5)})
        return fitted(keras.optimizers.MultiOptimizer(choice))

    model = both(train)
    assert [optimizer.lowering for optimizer in model.optimizer.optimizers] == [lowering] * 2
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    fit(model), fit(loaded)
    assert_same_bits(snapshot(loaded.weights), snapshot(model.weights))


@pytest.mark.only("jax", "torch")
def test_stateless_apply_equals_apply_and_changes_nothing():
    def make():
        variables = [variable([1, 2]), variable([3])]
        optimizer = ox.AdamW(0.1, use_ema=True, gradient_accumulation_steps=2, guards=[ox.guards.ClipNorm(1)])
        optimizer.build(variables[1:])
        optimizer.build(variables)
        return variables, optimizer

    (stateful, eager), (variables, optimizer) = make(), make()
    before = snapshot(variables + optimizer.variables)
    values, state = [v.value for v in variables], [v.value for v in optimizer.variables]
    for step in range(4):
        gradients = [tensor([step, 1], variables[0]), None if step == 1 else tensor([2], variables[1])]
        values, state = optimizer.stateless_apply(state, gradients, values)
        eager.apply(gradients, stateful)
    assert_close(stateful + eager.variables, list(map(keras.ops.convert_to_numpy, values + state)), 1e-6)
    assert_same_bits(snapshot(variables + optimizer.variables), before)
    with pytest.raises(ValueError, match="trainable_variables"):
        optimizer.stateless_apply(state, gradients, values[:1])


@on_tensorflow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_custom_step_on_bare_tensorflow_variables(jit_compile):
    import tensorflow as tf

    w, optimizer = tf.Variable([1.0, 2.0]), ox.SGD(0.25, momentum=0.5)

    @tf.function(jit_compile=jit_compile)
    def step():
        before = w + 0
        optimizer.apply_gradients([(w * 2, w)])
        return before, w + 0

    np.testing.assert_allclose(step(), [[1, 2], [0.5, 1]])
    np.testing.assert_allclose(step(), [[0.5, 1], [0, 0]])
    assert optimizer.lowering == ("xla" if jit_compile and (ON_GPU or not HAS_XLA_CALLS) else NATIVE)


@on_tensorflow
def test_a_traced_step_keeps_counting_after_the_optimizer_has_grown(lowering):
    import tensorflow as tf

    a, b, optimizer = variable([0]), variable([0]), ox.Adam(0.1)
    step_a, step_b = (
        tf.function(lambda: optimizer.apply([tf.ones(1)], [a])),
        tf.function(lambda: optimizer.apply([tf.ones(1)], [b])),
    )
    for step in (step_a, step_b, step_a, step_a, step_b):
        step()
    assert [v["counts"]["updates"] for v in optimizer.state_dict()["variables"]] == [3, 2]
    assert_close([a, b], [[-0.3], [-0.2]])


@on_tensorflow
def test_the_graph_grows_by_handles_alone(native):
    import tensorflow as tf

    def operations(count):
        variables = [variable([1.0]) for _ in range(count)]
        optimizer = ox.AdamW(global_clipnorm=1, use_ema=True, guards=[ox.guards.SkipOnMoment()])
        graph = tf.function(lambda g: optimizer.apply(g, variables)).get_concrete_function([tf.ones(1)] * count).graph
        return [op.type for op in graph.get_operations() if op.type != "Placeholder"]

    few = operations(2)
    assert few.count("OptxPass") == 3  # The norm, the guard behind it, and the step.
    assert operations(40) == few


@on_tensorflow
@pytest.mark.parametrize(
    ("arguments", "passes"),
    [
        ({"clipvalue": 1, "use_ema": True}, 1),
        ({"global_clipnorm": 1, "use_ema": True}, 2),
        ({"guards": [ox.guards.ClipValue(1)]}, 1),
        ({"guards": [ox.guards.SkipNonFinite(), ox.guards.ClipNorm(1)]}, 2),
        ({"guards": [ox.guards.ClipMoment()]}, 2),
    ],
    ids=str,
)
def test_passes_over_memory(arguments, passes, native):
    import tensorflow as tf

    w, optimizer = variable([1.0]), ox.AdamW(**arguments)
    graph = tf.function(lambda g: optimizer.apply([g], [w])).get_concrete_function(tf.ones(1)).graph
    kinds = [op.type for op in graph.get_operations()]
    assert kinds.count("OptxPass") == passes
    assert not {"If", "StatelessIf"} & set(kinds)


def test_minimize(lowering):
    def train(library):
        model, (x, y) = small_model(), small_data()
        if library is keras.optimizers:
            model.compile(library.Adam(0.05), "mse")
            model.fit(x, y, batch_size=len(x), epochs=2, verbose=0)
            return model
        optimizer = library.Adam(0.05, loss_scale_factor=8)
        for _ in range(2):
            before = np.mean((keras.ops.convert_to_numpy(model(x)) - y) ** 2)
            loss = optimizer.minimize(
                lambda: keras.ops.mean(keras.ops.square(model(x) - keras.ops.array(y))), model.trainable_variables
            )
            assert float(loss) == pytest.approx(before, rel=1e-5)
        return model

    both(train)


def test_minimize_keeps_moving_statistics():
    layer, (x, _) = keras.layers.BatchNormalization(momentum=0.5), small_data()
    layer.build(x.shape)
    ox.SGD().minimize(lambda: keras.ops.sum(layer(x, training=True)), layer.trainable_variables)
    assert_close([layer.moving_mean], [x.mean(axis=0) / 2])


@on_tensorflow
@pytest.mark.parametrize("in_graph", [False, True])
def test_minimize_finds_the_variables_itself(in_graph):
    import tensorflow as tf

    model, (x, _) = small_model(), small_data()
    model.get_layer("low").trainable = False
    bare, before = tf.Variable(1.0), snapshot(model.weights)
    optimizer = ox.SGD(0.1, groups=[ox.Group("middle/kernel", lr_multiplier=0)])

    def step():
        optimizer.minimize(lambda: tf.reduce_sum(model(x)) + bare)

    (tf.function(step) if in_graph else step)()
    moved = [not np.array_equal(old, w.numpy()) for old, w in zip(before, model.weights, strict=True)]
    assert moved == [False, False, False, True, True, True]
    assert bare.numpy() == pytest.approx(0.9)


@pytest.mark.parametrize("scale", [None, 4])
def test_accumulate_sums_and_step_applies_and_clears(scale, lowering):
    a, b = variable([0]), variable([1])
    optimizer = ox.SGD(1, weight_decay=0.5, clipvalue=2.5)
    optimizer = ox.LossScaleOptimizer(optimizer, scale) if scale else optimizer

    def accumulate(value, w):
        optimizer.accumulate([tensor([value * (float(optimizer.dynamic_scale) if scale else 1)], w)], [w])

    with pytest.raises(RuntimeError, match="accumulate"):
        optimizer.step()
    accumulate(100, b)
    optimizer.zero_grad()
    for value in (1, np.inf, 2) if scale else (1, 2):
        accumulate(value, a)
    optimizer.step()
    assert_close([a, b], [[-2.5], [1]])
    accumulate(1, b)
    optimizer.step()
    assert_close([a, b], [[-2.5], [-0.5]])
    assert (int(optimizer.iterations), optimizer.lowering) == (2, lowering)


@pytest.mark.once
def test_manual_and_periodic_accumulation_do_not_mix():
    w = variable([0])
    with pytest.raises(ValueError, match="not both"):
        ox.SGD(gradient_accumulation_steps=2).accumulate([tensor([1], w)], [w])


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("name", ["Nadam", "Muon"])
def test_an_eager_loop_gives_the_same_bits_once_it_runs_as_a_graph(name, native, monkeypatch):
    import tensorflow as tf

    from keras_optx.frameworks.tensorflow import graphs

    def train():
        variables, optimizer, _ = table.train(case, weights, gradients, ["float32"] * 5)
        optimizer.beta_2 = optimizer.momentum = 0.5
        with tf.GradientTape() as tape:  # Some loops step inside it.
            tape.watch([v.value for v in variables])
            for step in gradients[:2]:
                apply(optimizer, step, variables)
        return variables, optimizer

    arguments = {"learning_rate": table.FALLING, "gradient_accumulation_steps": 2, "lazy": True}
    case = table.Case(name, arguments, guards=(("ClipNorm", {"limit": 2.0, "order": 3}),))
    weights, gradients = table.stream(sparse=table.SPARSE, steps=6)
    expected, eager = train()
    traces, trace = [], graphs._trace
    monkeypatch.setattr(graphs, "EAGER_CALLS", 1)
    monkeypatch.setattr(graphs, "_trace", lambda *a, **k: traces.append(k["jit_compile"]) or trace(*a, **k))
    variables, optimizer = train()
    assert traces.count(False) == 1
    gradients[0][3].indices[0] = -1
    with pytest.raises(tf.errors.InvalidArgumentError, match="has index -1"):
        apply(optimizer, gradients[0], variables)
    assert_same_bits(snapshot(variables + optimizer.variables), snapshot(expected + eager.variables))


@on_tensorflow
def test_no_xla_where_keras_would_use_none(monkeypatch):
    from keras_optx.frameworks.tensorflow import graphs, internals

    monkeypatch.setenv("KERAS_OPTX_LOWERING", "portable")
    monkeypatch.setattr(internals.FOR_XLA, "is_deterministic", lambda: True)
    monkeypatch.delattr(graphs, "under_xla")
    case = table.Case("Adam", {"lazy": True, "global_clipnorm": 1.0})
    variables, optimizer, reference = table.train(case, *table.stream(sparse=table.SPARSE, steps=2), ["float32"] * 5)
    assert_close(variables, reference.weights)
    assert optimizer.lowering == "plain"
