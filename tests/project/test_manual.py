"""Runs the Python samples of the README and the manual, a page to a process."""

import re

import pytest
from forks import run_python
from helpers import ROOT

pytestmark = pytest.mark.only("tensorflow")

# What the samples take for granted. Those of the first page stand alone.
GIVEN = """
import keras, numpy as np, tensorflow as tf
import keras_optx as ox

def build_model():
    layers = [keras.layers.Embedding(9, 2, name="embedding"), keras.layers.Flatten(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *layers, keras.layers.Dense(1)])

x, y, loss, model = np.ones((4, 3), "int32"), np.ones((4, 1)), "mse", build_model()
model.compile("adam", loss)
model.save("saved_with_stock_adam.keras")
model.compile(optimizer := ox.Adam(), loss)
backbone, variables = model.layers[2], model.trainable_variables
gradients, loss_fn = [tf.ones_like(variable) for variable in variables], lambda: tf.reduce_sum(model(x))
"""
SAMPLES = {
    page.name: samples
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (samples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("page", SAMPLES)
def test_the_samples_run(page, tmp_path):
    code = [
        "import os, sys; os.chdir(sys.argv[1])",
        "" if page == "index.md" else GIVEN,
        *SAMPLES[page],
        "print('end')",
    ]
    assert run_python("\n".join(code), tmp_path).endswith("end\n")
