"""A custom TensorFlow train step into which gradient spikes and then a NaN are injected.

They wreck stock SGD, and the guarded one skips them. Usage: `guarded_training.py [PLOT.png]`.
"""

import sys

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import keras_optx as ox

STEPS = 400
FAULTS = {120: 300.0, 200: 300.0, 300: np.nan}  # What the gradient is multiplied by at these steps.

images, labels = load_digits(return_X_y=True)
images, labels = tf.constant(images / 16, "float32"), tf.constant(labels)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def train(optimizer):
    """Returns the loss on all the data after each step."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])

    @tf.function
    def step(batch, fault):
        with tf.GradientTape() as tape:
            loss = cross_entropy(tf.gather(labels, batch), model(tf.gather(images, batch)))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply([fault * gradient for gradient in gradients], model.trainable_variables)
        return cross_entropy(labels, model(images))

    batches = np.random.default_rng(0).integers(len(labels), size=(STEPS, 64))
    return [float(step(batch, tf.constant(FAULTS.get(i, 1.0)))) for i, batch in enumerate(batches)]


guarded = ox.SGD(0.05, 0.9, guards=[ox.guards.SkipOnMomentNorm(factor=4, after=20, decay=0.99)])
losses = {"Keras SGD": train(keras.optimizers.SGD(0.05, 0.9)), "keras-optx SGD with SkipOnMomentNorm": train(guarded)}

figure = Figure(figsize=(7, 3.5), layout="constrained")
axes = figure.subplots()
for name, curve in losses.items():
    print(f"{name}: final loss {curve[-1]:.3f}")
    axes.semilogy(curve, label=name)
for step, fault in FAULTS.items():
    axes.axvline(step, color="grey", linestyle=":")
    axes.text(step + 3, 0.03, "NaN" if np.isnan(fault) else "spike", transform=axes.get_xaxis_transform())
axes.set(xlabel="step", ylabel="loss")
axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
path = sys.argv[1] if len(sys.argv) > 1 else "guarded_training.png"
figure.savefig(path, dpi=110)
print(f"Skipped steps: {guarded.stats()['skipped_steps']}. The plot is in {path}")
