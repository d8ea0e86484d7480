"""Trains a small transformer on real text with each optimizer, and draws the loss curves: `quality.py [PICTURE]`.

The text is the part of Python's reference manual that every Python ships, for `help()`; it is the Python Software
Foundation's. The rates are not tuned, so this is no ranking.
"""

import os
import sys
from pydoc_data.topics import topics

os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3")

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from keras import layers

import keras_optx as ox

CONTEXT, WIDTH, BATCH, STEPS, READINGS, SEEDS = 32, 64, 16, 1000, 10, (0, 1, 2)
ADAM = 3e-3
FAMILIES = {
    "Momentum and norms": {"SGD": (0.1, 0.9), "LARS": (3.0,), "Lamb": (0.02,), "NovoGrad": (0.02,), "Muon": (0.01,)},
    "One adaptive rate": {"Adagrad": (0.3,), "Adadelta": (10.0,), "RMSprop": (ADAM,), "Ftrl": (0.3,), "Lion": (5e-4,)},
    "Adam": dict.fromkeys(("Adam", "AdamW", "AMSGrad", "LazyAdam", "Adamax", "Nadam", "AdaBound", "AMSBound"), (ADAM,)),
    "After Adam": {
        **dict.fromkeys(("RAdam", "AdaBelief", "Yogi", "Adan", "AdEMAMix", "Lookahead"), (ADAM,)),
        "Adafactor": (0.03,),
        "ScheduleFreeAdamW": (0.01,),
    },
}


def windows():
    """Training and held-out passages. Some topics repeat others, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    text = np.frombuffer("\n".join(paragraphs).encode("ascii", "replace"), np.uint8).astype("int32")
    passages = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    passages = np.random.default_rng(0).permutation(passages)
    return passages[512:], passages[:512]


class Positions(keras.Layer):
    def build(self, shape):
        self.embeddings = self.add_weight(shape[1:], "uniform", name="embeddings")

    def call(self, x):
        return x + self.embeddings


def transformer():
    inputs = keras.Input((CONTEXT,), dtype="int32")
    x = Positions()(layers.Embedding(128, WIDTH)(inputs))
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, WIDTH // 4)(normed, normed, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(128, name="head")(layers.LayerNormalization()(x)))


class Trainer:
    """One model, compiled once, that each run starts afresh."""

    def __init__(self):
        self.model, (self.training, self.held_out) = transformer(), windows()
        self.loss = tf.function(self._loss, jit_compile=True)
        self.gradients = tf.function(self._gradients, jit_compile=True)

    def _loss(self, passages):
        logits = self.model(passages[:, :-1])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(passages[:, 1:], logits))

    def _gradients(self, passages):
        with tf.GradientTape() as tape:
            loss = self._loss(passages)
        return tape.gradient(loss, self.model.trainable_variables)

    def run(self, optimizer, seed):
        keras.utils.set_random_seed(seed)
        self.model.set_weights(transformer().get_weights())
        step = tf.function(lambda batch: optimizer.apply(self.gradients(batch), self.model.trainable_variables))
        picks = np.random.default_rng(seed).integers(0, len(self.training), (READINGS, STEPS // READINGS, BATCH))
        curve = []
        for stretch in picks:
            for batch in stretch:
                step(self.training[batch])
            curve.append(float(self.loss(self.held_out)))
        return curve


def create(name, rate, *arguments, **more):
    if name != "ScheduleFreeAdamW":
        rate = keras.optimizers.schedules.CosineDecay(rate / 20, STEPS - 50, 0.05, warmup_target=rate, warmup_steps=50)
    if name == "Lookahead":
        return ox.Lookahead(ox.Adam(rate))
    if name.endswith("Bound"):
        more["base_learning_rate"] = ADAM
    return ox.create(name, rate, *arguments, **more, **({"exclude_layers": ["head"]} if name == "Muon" else {}))


def main(picture="quality.png"):
    trainer, steps = Trainer(), np.arange(1, READINGS + 1) * STEPS // READINGS
    print(f"{trainer.model.count_params():,} parameters, {trainer.training.size:,} characters")
    figure, panels = plt.subplots(1, len(FAMILIES) + 1, figsize=(16, 3.8), sharey=True, layout="constrained")
    for panel, (family, members) in zip(panels, FAMILIES.items(), strict=False):
        panel.set_title(family)
        for name, arguments in members.items():
            curve = trainer.run(create(name, *arguments), SEEDS[0])
            panel.plot(steps, curve, label=name)
            print(f"{name}: {curve[-1]:.3f}", flush=True)

    finals = {}
    for dtype, style in (("float32", "C0-"), ("bfloat16", "C1--")):
        curves = [trainer.run(create("AdamW", ADAM, slot_dtype=dtype, seed=seed), seed) for seed in SEEDS]
        panels[-1].plot(steps, np.transpose(curves), style)[0].set_label(dtype)
        finals[dtype] = np.array(curves)[:, -1]
        print(f"AdamW with {dtype} slots: {finals[dtype].round(4)}", flush=True)
    differences = 100 * (finals["bfloat16"] / finals["float32"] - 1)
    print(f"bfloat16 against float32, %: {differences.round(2)}; 1% {'met' if max(abs(differences)) < 1 else 'MISSED'}")

    panels[-1].set_title("AdamW's slots, three seeds")
    panels[0].set_ylabel("Held-out loss, nats a character")
    for panel in panels:
        panel.set(xlabel="Step", ylim=(1.1, 2.8))
        panel.legend(fontsize=8)
    figure.savefig(picture, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
