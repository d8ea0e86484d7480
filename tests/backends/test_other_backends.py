"""Backends without a folder in `frameworks/`, each in a process of its own."""

import importlib.util

import keras
import numpy as np
import pytest
from forks import run_python
from helpers import KERAS_VERSION, TESTS, fit, small_data, small_model

import keras_optx as ox

pytestmark = pytest.mark.only("jax", "mlx")  # Keras's numpy backend needs JAX, which `nox -s mlx` installs too.

PREDICT = """
    import sys, keras, numpy as np, keras_optx
    for path in sys.argv[2:]:
        model = keras.saving.load_model(path)
        assert type(model.optimizer).__module__.startswith("keras_optx")
        np.save(path + ".npy", model.predict(np.load(sys.argv[1]), verbose=0))
"""
TRAINER = """
from keras.src.backend.numpy import trainer

class Trainer(trainer.Trainer):
    train_function = train_step = None

    def make_train_function(self, force=False):
        self.train_function = print
"""


@pytest.mark.parametrize("name", ["numpy", "openvino"])
def test_a_model_that_was_trained_with_us_loads_and_predicts(name, tmp_path):
    if name == "openvino" and not importlib.util.find_spec("keras_openvino"):
        pytest.skip("`nox -s mlx` installs it.")
    optimizers = [
        ox.AdamW(ox.schedules.Warmup(0.1, 9), use_ema=True, guards=[ox.guards.SkipNonFinite()]),
        ox.LossScaleOptimizer(ox.Muon(0.1, groups=[ox.Group("head", lr_multiplier=0.5)])),
        ox.Adagrad(0.1, slot_dtype="8bit"),
    ]
    x, expected = small_data()[0], {}
    np.save(tmp_path / "x.npy", x)
    for i, optimizer in enumerate(optimizers):
        model = keras.Sequential([small_model(), keras.layers.Dense(80), keras.layers.Dense(80), keras.layers.Dense(1)])
        model.compile(optimizer, "mse")
        fit(model)
        model.save(path := tmp_path / f"{i}.keras")
        expected[path] = model.predict(x, verbose=0)
    run_python(PREDICT, tmp_path / "x.npy", *expected, KERAS_BACKEND=name)
    for path, outputs in expected.items():
        np.testing.assert_allclose(np.load(f"{path}.npy"), outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="Keras takes backends as plugins from 3.16 on.")
def test_the_step_runs_on_a_backend_that_we_have_never_heard_of(tmp_path):
    """The plugin is Keras's numpy backend under another name."""
    source = tmp_path / "keras_unheard_of" / "src"
    source.mkdir(parents=True)
    (source / "__init__.py").write_text("from keras.src.backend.numpy import *")
    (source / "trainer.py").write_text(TRAINER)
    code = """
        import sys, pytest
        sys.path.insert(0, sys.argv[1])
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[2]]))
    """
    tests = TESTS / "backends" / "test_steps_on_keras_ops.py"
    assert " passed" in run_python(code, tmp_path, tests, KERAS_BACKEND="unheard_of", KERAS_ALLOW_UNOFFICIAL_BACKEND=1)
