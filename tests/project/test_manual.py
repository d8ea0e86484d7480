"""Runs the Python samples of the README and the manual, a page to a process."""

import re

import pytest
from forks import run_python
from helpers import BACKEND
from samples import PAGES, samples_of

START = """
import os, sys, warnings
os.chdir(sys.argv[1])
warnings.filterwarnings("error", category=UserWarning, module="keras_optx|__main__")
"""
# What the guides take for granted, as the first page says.
GIVEN = """
import keras, numpy as np
import keras_optx as ox

def build_model():
    layers = keras.layers
    backbone = keras.Sequential([keras.Input((6,)), layers.Dense(4), layers.BatchNormalization()])
    table = [keras.Input((3,), dtype="int32"), layers.Embedding(9, 2, name="embedding"), layers.Flatten()]
    return keras.Sequential([*table, backbone, layers.Dense(3), layers.Dense(1)])

keras.utils.set_random_seed(0)
x, y = np.random.randint(9, size=(8, 3), dtype="int32"), np.random.normal(size=(8, 1)).astype("float32")
model, loss, loss_fn = build_model(), "mse", keras.losses.MeanSquaredError()
backbone = model.layers[2]
"""
SPECIAL = {
    "from_keras.md": """
model.compile("adam", loss)
model.save("saved_with_keras_adam.keras")
""",
    "diverging.md": """
from callbacks import runs
gan, batch = runs.Adversaries(), (np.ones((2, 4), "float32"), np.ones((2, 1), "float32"))
gan.g_optimizer, gan.d_optimizer = gan.of_maker, gan.of_judge
images = type("Images", (keras.utils.PyDataset,), {"num_batches": 1, "__getitem__": lambda *_: batch})()
""",
    "distributed.md": """
if keras.config.backend() == "torch":
    import torch
    os.environ.update(GLOO_SOCKET_IFNAME="lo", WORLD_SIZE="1", RANK="0")
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/meeting", world_size=1, rank=0)
""",
}


@pytest.mark.slow
@pytest.mark.sampled(4)
@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page, BACKEND)])
def test_the_samples_run_without_a_warning(page, tmp_path):
    given = [] if page in ("README.md", "index.md") else [GIVEN, SPECIAL.get(page, "")]
    code = [START, *given, *samples_of(page, BACKEND), "print('end')"]
    assert run_python("\n".join(code), tmp_path).endswith("end\n")


@pytest.mark.once
def test_no_sample_escapes_the_tests():
    text = "".join(PAGES.values())
    assert set(re.findall(r"^```(\w+)", text, re.MULTILINE)) == {"python", "sh", "dockerfile"}
    named = {word for comment in re.findall("^<!-- on: (.*) -->$", text, re.MULTILINE) for word in comment.split()}
    assert named == {"tensorflow", "jax", "torch", "hub"}
