"""Trains a classifier of handwritten digits. Only the optimizer's import differs from plain Keras.

The data is the UCI optical digits set (Alpaydin and Kaynak), which scikit-learn ships.
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_optx as ox

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu"), keras.layers.Dense(10)]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(ox.AdamW(2e-3, weight_decay=0.05), loss, metrics=["accuracy"])
model.fit(x, y, epochs=10, verbose=2)

print(f"Lowering: {model.optimizer.lowering}")
print(f"Test accuracy: {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")
