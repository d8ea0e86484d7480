"""An optimizer of one's own: ADOPT, from its paper, checked against NumPy and then put to work."""

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_optx as ox
from keras_optx import rules


@keras.saving.register_keras_serializable("examples")
class Adopt(ox.Optimizer):
    """Adam that normalizes by the second moment *before* this gradient, and only then applies momentum.

    Reference: Taniguchi et al., 2024, "ADOPT: modified Adam can converge with any beta_2 with the optimal rate".
    """

    slots = (rules.Slot("momentum"), rules.Slot("velocity"))
    beta_1 = rules.Number("[0, 1)", default=0.9)
    beta_2 = rules.Number("[0, 1)", default=0.9999)
    epsilon = rules.Epsilon(default=1e-6)

    @staticmethod
    def rule(g, w, state, h):
        is_first = h.t == 1  # The first gradient only starts the second moment.
        scaled = rules.limit(g / rules.maximum(rules.sqrt(state.velocity), h.epsilon), (h.t - 1) ** 0.25)
        state.momentum = rules.where(is_first, 0.0, rules.moving_average(state.momentum, scaled, h.beta_1))
        state.velocity = rules.where(is_first, g * g, rules.moving_average(state.velocity, g * g, h.beta_2))
        return h.learning_rate * state.momentum


def adopt_in_numpy(w, gradients):
    m, v = 0, gradients[0] ** 2
    for t, g in enumerate(gradients[1:], 1):
        m = 0.9 * m + 0.1 * np.clip(g / np.maximum(np.sqrt(v), 1e-6), -(t**0.25), t**0.25)
        w = w - 0.001 * m
        v = 0.9999 * v + 0.0001 * g**2
    return w


def main():
    ox.testing.check_optimizer(Adopt, adopt_in_numpy, tolerance=2e-6)

    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
    optimizer = Adopt(0.01, weight_decay=0.01, groups=[ox.Group("bias", weight_decay=0.0)])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(images / 16, labels, epochs=8, validation_split=0.2, verbose=0).history
    print(f"Lowering: {optimizer.lowering}. Test accuracy: {history['val_accuracy'][-1]:.3f}")


if __name__ == "__main__":
    main()
