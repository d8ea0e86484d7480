"""State follows its variables through freezing, quantizing, and new layers."""

import json
import random

import h5py
import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    small_data,
    small_model,
    snapshot,
    updates_of,
    variable,
)
from test_saved_files import SAVED, written_by_keras_3_16
from test_saving import Unnamed

import keras_optx as ox

pytestmark = pytest.mark.filterwarnings("error:.*(Skipping|afresh)")


def as_released(path):
    """Takes out of a weights file what the first release did not write."""
    with h5py.File(path, "r+") as file:
        group = file["optimizer/vars"]
        state = json.loads(np.asarray(group.pop("header")).tobytes())
        for key in ("frozen", "model", "arrivals"):
            del state[key]
        for record in state["variables"]:
            del record["position"]
        group["header"] = np.frombuffer(json.dumps(state).encode(), np.uint8)


def _frozen_after(gradient):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(ox.SGD(1, momentum=0.5), "mse")
    apply(model.optimizer, [[[gradient]]], model.weights)
    model.trainable = False
    return model


def _thawed_step(model):
    model.trainable = True
    apply(model.optimizer, [[[0]]], model.weights)
    return model.weights[0].numpy().item()


@pytest.mark.parametrize("way", ["weights", "keras", "state_dict", *["checkpoint"] * (BACKEND == "tensorflow")])
def test_a_frozen_variables_state_is_saved(way, tmp_path):
    model, twin = _frozen_after(1), _frozen_after(100)
    if way == "weights":
        model.save_weights(tmp_path / "m.weights.h5"), twin.load_weights(tmp_path / "m.weights.h5")
    elif way == "keras":
        for _ in range(2):  # The second time, it is only parked.
            model.save(tmp_path / "m.keras")
            model = twin = keras.models.load_model(tmp_path / "m.keras")
    elif way == "state_dict":
        twin.set_weights(model.get_weights()), twin.optimizer.load_state_dict(model.optimizer.state_dict())
    else:
        import tensorflow as tf

        path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(model=twin, optimizer=twin.optimizer).read(path)
    assert _thawed_step(twin) == -1.5


def test_what_an_older_file_lacks_starts_afresh_with_a_warning(tmp_path):
    _frozen_after(1).save_weights(tmp_path / "m.weights.h5")
    as_released(tmp_path / "m.weights.h5")
    twin = _frozen_after(100)
    with pytest.warns(UserWarning, match="kernel', so those start afresh"):
        twin.load_weights(tmp_path / "m.weights.h5")
    assert _thawed_step(twin) == -1


def test_stock_keras_saves_frozen_variables_slots_too(tmp_path):
    models = [small_model(), small_model()]
    for model, optimizer in zip(models, (keras.optimizers.Adam(0.05), ox.Adam(0.5)), strict=True):
        model.compile(optimizer, "mse")
        fit(model)
        model.layers[0].trainable = False
    models[0].save_weights(tmp_path / "m.weights.h5"), models[1].load_weights(tmp_path / "m.weights.h5")
    for model in models:
        model.trainable = True
        model.compile(model.optimizer, "mse")
        fit(model)
    assert_close(models[1].weights, snapshot(models[0].weights))


class Gan(keras.Model):
    """Neither optimizer is the model's own, and no layer has the same name twice."""

    def __init__(self):
        super().__init__()
        self.critic, self.maker = Unnamed(), Unnamed()
        self.critic(np.ones((1, 4))), self.maker(np.ones((1, 4)))
        self.optimizers, self.built = [ox.Adam(0.1), ox.Adam(0.1)], True

    def train(self, gradient):
        self.critic.trainable = True
        for part, optimizer in zip((self.critic, self.maker), self.optimizers, strict=True):
            apply(optimizer, [np.full(w.shape, gradient) for w in part.weights], part.weights)
        self.critic.trainable = False


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_gan_that_is_saved_while_its_critic_is_frozen(earlier_steps, tmp_path):
    gan, twin = Gan(), Gan()
    gan.train(1)
    gan.save_weights(tmp_path / "gan.weights.h5")
    for _ in range(earlier_steps):
        twin.train(100)
    for part, optimizer in zip((twin.critic, twin.maker), twin.optimizers, strict=True) if not earlier_steps else ():
        optimizer.build(part.weights)
    twin.load_weights(tmp_path / "gan.weights.h5")
    gan.train(-0.3), twin.train(-0.3)
    assert_same_bits(snapshot(twin.weights), snapshot(gan.weights))


@pytest.mark.once
def test_frozen_state_that_goes_by_a_path_which_has_changed_is_named():
    def step(names, optimizer):
        apply(optimizer, [[1]] * len(names), variables := [variable([0], name=name) for name in names])
        return variables

    first, second = ox.Adam(), ox.Adam()
    step(["trained", "frozen"], first)[1].trainable = False
    second.load_state_dict(first.state_dict())
    step(["trained"], second)
    with pytest.warns(UserWarning, match="'renamed' starts afresh.*'frozen'.*bind"):
        step(["renamed"], second)


def _reloaded(model, tmp_path):
    model.save(tmp_path / "model.keras")
    return keras.models.load_model(tmp_path / "model.keras")


@pytest.mark.sampled(3)
def test_a_quantized_model_loads_and_its_biases_resume(scaling, tmp_path):
    model = small_model()
    model.compile(scaling(ox.Adam(0.05, groups=[ox.Group("low/kernel", beta_1=0.5)])), "mse")
    fit(model)
    model.quantize("int8")
    loaded = _reloaded(model, tmp_path)
    assert updates_of(loaded.optimizer) == [3] * 3
    assert_same_bits(snapshot(loaded.optimizer.variables), snapshot(model.optimizer.variables))


def _with_new_head(model):
    return keras.Sequential([keras.Input((4,)), *model.layers[:-1], small_model(7).layers[-1]])


@pytest.mark.sampled(3)
def test_a_new_head_with_the_same_optimizer(scaling, tmp_path):
    first = small_model()
    first.compile(scaling(ox.Adam(0.05, use_ema=True)), "mse")
    fit(first)
    second = _with_new_head(first)
    second.compile(first.optimizer, "mse")
    fit(second)
    loaded = _reloaded(second, tmp_path)
    fit(second), fit(loaded)
    assert updates_of(loaded.optimizer) == [9] * 4 + [6] * 2
    assert_same_bits(snapshot(loaded.weights), snapshot(second.weights))
    fit(first)
    assert updates_of(_reloaded(first, tmp_path).optimizer) == [12] * 4 + [6] * 2


@pytest.mark.only("torch")
@written_by_keras_3_16
@pytest.mark.filterwarnings("ignore:.*afresh")
def test_files_that_release_0_1_0_wrote_after_such_changes_load():
    assert updates_of(keras.models.load_model(SAVED / "format_1_quantized.keras").optimizer) == [3] * 3
    assert updates_of(keras.models.load_model(SAVED / "format_1_new_head.keras").optimizer) == [6] * 4 + [3] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: ox.Lookahead(ox.SGD(0.0), 2),
        lambda: ox.ScheduleFreeAdamW(0.0),
        lambda: ox.Lookahead(ox.SGD(0.0, lazy=True, gradient_accumulation_steps=2), 1),
    ],
    ids=["Lookahead", "ScheduleFreeAdamW", "lazy"],
)
@pytest.mark.sampled(3)
def test_a_copy_of_the_weights_is_taken_at_the_first_update(make, lowering, tmp_path, table_size):
    pretrained, model = small_model(5), small_model()
    pretrained.compile(ox.Adam(0.05), "mse")
    pretrained.optimizer.build(pretrained.trainable_variables)
    pretrained.save_weights(tmp_path / "m.weights.h5")
    model.compile(make(), "mse")
    model.evaluate(*small_data(), verbose=0)
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(tmp_path / "m.weights.h5")
    model.optimizer.build(model.trainable_variables)
    assert_close(model.weights, snapshot(pretrained.weights))
    model.set_weights(expected := small_model(9).get_weights())
    fit(model)
    assert_close(model.weights, expected)
    assert model.optimizer.lowering == lowering


def _live(seed, folder):
    """A model's life. With a folder, it is also saved and loaded now and then."""
    rng, optimizer = (
        random.Random(seed),
        ox.Lookahead(ox.Adam(0.05, use_ema=seed % 2, gradient_accumulation_steps=2), 2),
    )
    hidden, head = small_model().layers[:2], small_model().layers[2]

    def assembled():
        model = keras.Sequential([keras.Input((4,)), *hidden, head])
        model.compile(optimizer, "mse", jit_compile=BACKEND == "jax")
        return model

    for moment in range(16):
        event = rng.choice(["fit", "fit", "freeze", "freeze", "unfreeze", "add", "drop", "save", "save", "weights"])
        layer = rng.choice(hidden)
        if event == "fit" or moment in (0, 15):
            fit(assembled())
        elif event in ("freeze", "unfreeze"):
            layer.trainable = event == "unfreeze"
        elif event == "add":
            start = keras.initializers.GlorotUniform(moment)
            hidden.insert(hidden.index(layer), keras.layers.Dense(4, "tanh", kernel_initializer=start))
        elif event == "drop" and len(hidden) > 1:
            hidden.remove(layer)
        elif event in ("save", "weights") and folder:
            loaded = _reloaded(model := assembled(), folder)
            if event == "weights":
                model.save_weights(folder / "m.weights.h5")
                loaded.optimizer.reset()
                loaded.load_weights(folder / "m.weights.h5")
            optimizer, (*hidden, head) = loaded.optimizer, loaded.layers
    for layer in hidden:
        layer.trainable = True
    fit(model := assembled())
    return snapshot(model.weights)


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(8)
def test_saving_and_loading_changes_nothing_in_a_models_life(seed, tmp_path):
    assert_same_bits(_live(seed, tmp_path), _live(seed, None))


@pytest.mark.only("tensorflow")
def test_a_checkpoint_keeps_state_that_waits_for_the_first_step(tmp_path):
    import tensorflow as tf

    w, (first, second, third) = variable([0]), (ox.SGD(1, momentum=0.5) for _ in range(3))
    apply(first, [[1]], [w])
    second.load_state_dict(first.state_dict())
    tf.train.Checkpoint(optimizer=third).read(tf.train.Checkpoint(optimizer=second).write(str(tmp_path / "c")))
    apply(third, [[0]], [w])
    assert_close([w], [[-1.5]])
