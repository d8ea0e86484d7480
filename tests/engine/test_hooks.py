"""`fit` and its relatives behave as Keras's do, and survive Ctrl-C."""

import inspect
import signal

import keras
import numpy as np
import pytest
from helpers import assert_close, fit, small_data, small_model

import keras_optx as ox


@pytest.mark.once
@pytest.mark.parametrize("library", [ox, keras.optimizers])
def test_the_model_may_be_passed_by_keyword(library):
    model, (x, y) = small_model(), small_data()
    keras.Model.compile(self=model, optimizer=library.SGD(), loss="mse")
    keras.Model.fit(self=model, x=x, y=y, batch_size=8, verbose=0)
    keras.Model.make_train_function(self=model, force=True)
    assert int(model.optimizer.iterations.numpy()) == 3


@pytest.mark.once
@pytest.mark.parametrize("library", [ox, keras.optimizers])
@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("fit", (), {"epoch": 3}),
        ("fit", (), {"model": None, "original": None}),
        ("fit", (0,), {"x": 0}),
        ("fit", (None,) * 20, {}),
        ("compile", (), {"optimiser": "sgd"}),
        ("make_train_function", (), {"forced": True}),
    ],
)
def test_wrong_arguments_get_keras_own_error(library, name, args, kwargs):
    (model := small_model()).compile(library.SGD(), "mse")
    with pytest.raises(TypeError) as expected:
        inspect.unwrap(getattr(keras.Model, name))(model, *args, **kwargs)
    with pytest.raises(TypeError) as found:
        getattr(model, name)(*args, **kwargs)
    assert str(found.value) == str(expected.value)
    assert found.value.__context__ is None


def _interrupt_after(model, name, call):
    """Has Ctrl-C arrive just as that call of the model's function returns."""
    function, calls = getattr(model, name), []

    def interrupted(*args, **kwargs):
        result = function(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return result

    vars(model)[name] = interrupted


def _after_steps(count):
    (model := small_model()).compile(keras.optimizers.Adam(0.05), "mse", run_eagerly=True)
    fit(model, steps_per_epoch=count)
    return model.get_weights()


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    ("name", "call", "steps"),
    [("train_function", 2, 2), ("_purge_model_variables", 1, 1), ("test_function", 1, 3)],
    ids=["a step", "emptying the variables", "validation"],
)
def test_ctrl_c_while_the_arrays_change_hands_leaves_the_model_whole(name, call, steps):
    (model := small_model()).compile(ox.Adam(0.05), "mse")
    model.optimizer.build(model.trainable_variables)
    model.make_train_function(), model.make_test_function()
    _interrupt_after(model, name, call)
    with pytest.raises(KeyboardInterrupt):
        fit(model, 2, validation_data=small_data())
    assert int(model.optimizer.iterations.numpy()) == steps
    assert_close(model.weights, _after_steps(steps))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.only("jax")
def test_ctrl_c_in_a_callback_is_not_put_off_and_in_train_on_batch_loses_nothing(monkeypatch):
    def interrupt(batch, logs):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The signal was put off.")

    def make_function(step, **arguments):
        model.step = make(step, **arguments)
        _interrupt_after(model, "step", 2)
        return model.step

    (model := small_model()).compile(ox.Adam(0.05), "mse")
    make = model._make_function
    monkeypatch.setattr(model, "_make_function", make_function)
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)])
    with pytest.raises(KeyboardInterrupt):
        model.train_on_batch(*(np.split(part, 3)[1] for part in small_data()))
    assert_close(model.weights, _after_steps(2))
