"""KerasHub's tasks, on a tiny GPT-2 that needs no download. `./dev extras` runs them."""

import re
import signal
import zipfile

import keras
import keras_hub
import numpy as np
import pretrained
import pytest
from forks import Process
from helpers import NATIVE, assert_close, assert_same_bits, snapshot
from keras_hub.src.tokenizers.byte_pair_tokenizer import bytes_to_unicode
from samples import samples_of

import keras_optx as ox
from keras_optx.saving import archive

EXAMPLE = """
    import os, signal, pretrained
    from keras_optx.callbacks import Checkpoint
    save = Checkpoint.on_epoch_end
    def save_and_be_killed(self, epoch, logs=None):
        save(self, epoch, logs)
        os.kill(os.getpid(), signal.SIGKILL)
    if "KILLED" in os.environ:
        Checkpoint.on_epoch_end = save_and_be_killed
    pretrained.main()
"""


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    folder, words = str(tmp_path_factory.mktemp("gpt2")), [*bytes_to_unicode()[1], "th", "<|endoftext|>"]
    keras.utils.set_random_seed(0)
    keras_hub.models.GPT2Backbone(len(words), 2, 2, 32, 64, max_sequence_length=64).save_to_preset(folder)
    keras_hub.models.GPT2Tokenizer({word: i for i, word in enumerate(words)}, ["t h"]).save_to_preset(folder)
    return folder


@pytest.mark.parametrize("how", [[], ["--lora"]], ids=["whole", "lora"])
def test_the_example_learns_and_resumes_bit_for_bit_after_a_kill(how, preset, tmp_path):
    def start(name, **environment):
        arguments = [*how, "--preset", preset, "--steps=6", "--checkpoint", tmp_path / name]
        return Process(EXAMPLE, *arguments, **environment)

    straight, killed = start("straight"), start("killed", KILLED=1)
    errors = killed.communicate()[1]
    assert killed.returncode == -signal.SIGKILL, errors
    resumed, straight = start("killed").finish(), straight.finish()
    assert re.findall(r"Epoch (\d)", resumed) == ["2", "3"]
    assert resumed.endswith(f"on {NATIVE}\n")
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", straight))
    assert after < before - 0.003  # LoRA has little to work with in random weights.
    ends = []
    for name in ("killed", "straight"):
        with zipfile.ZipFile(tmp_path / name / "checkpoint-000003.zip") as file:
            ends.append(archive.loaded(archive.read(file)["model"]))
    assert_same_bits(ends[0]["variables"], ends[1]["variables"])
    np.testing.assert_equal(*(end["optimizers"][0]["state"]["variables"] for end in ends))


def test_the_manuals_samples_run(preset, tmp_path, monkeypatch):
    resnet = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block", image_shape=(None, None, 3))
    resnet.save_to_preset(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(64, 28, 28)), np.arange(64) % 10
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: (images, None))
    for sample in samples_of("fine_tuning.md", "hub"):
        code = sample.replace(pretrained.PRESET, preset).replace("hf://timm/resnet18.a1_in1k", str(tmp_path))
        exec(code, names := {})
        model = names["model"]
        assert "changed the model's features" in model.optimizer.describe_rule(model.trainable_weights[0])


def _task(preset, library, lora=False):
    keras.utils.set_random_seed(0)
    model = pretrained.load(preset, lora)
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    model.compile(library.AdamW(1e-3, epsilon=1e-4, global_clipnorm=1.0))
    return model


def _fit(model, preset):
    model.fit(*pretrained.passages(preset, 8), batch_size=4, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize("lora", [False, True])
def test_it_trains_as_with_stock_keras(lora, preset):
    ours, stock = (_fit(_task(preset, library, lora), preset) for library in (ox, keras.optimizers))
    assert ours.optimizer.lowering == NATIVE
    assert_close(ours.trainable_weights, snapshot(stock.trainable_weights), 1e-4)


@pytest.mark.once
def test_load_model_drops_the_optimizer_and_load_weights_brings_it_back(preset, tmp_path):
    saved = _fit(_task(preset, ox), preset)
    saved.save(tmp_path / "task.keras"), saved.save_weights(tmp_path / "task.weights.h5")
    with pytest.warns(UserWarning, match="compile"):
        assert not isinstance(keras.models.load_model(tmp_path / "task.keras").optimizer, ox.Optimizer)
    resumed = _task(preset, ox)
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(tmp_path / "task.weights.h5")
    assert_same_bits(snapshot(_fit(resumed, preset).weights), snapshot(_fit(saved, preset).weights))


@pytest.mark.once
def test_the_roles_of_a_model_with_experts_and_the_blocks_of_a_resnet():
    model = keras_hub.models.MixtralBackbone(50, 1, 4, 16, 32, 2, num_experts=4)
    optimizer = ox.Muon(flatten=True).bind(model)
    optimizer.build(model.trainable_variables)
    found = {v.name: (optimizer.role_of(v).kind, optimizer.describe_rule(v)) for v in model.trainable_variables}
    assert found["expert_feedforward_output_dense"] == ("matrix", "Muon, as 4 of 32 x 16")
    assert found["scale"] == ("norm", "AdamW")
    resnet18 = keras_hub.models.ResNetBackbone([64], [7], [64, 128, 256, 512], [2] * 4, [1, 2, 2, 2], "basic_block")
    assert len({group.lr_multiplier for group in ox.layerwise_decay(resnet18, 0.9, nested=True)}) == 1 + 8
