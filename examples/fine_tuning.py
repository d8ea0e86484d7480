"""Fine-tuning with groups and staged unfreezing: a network that knows the digits 0 to 4 learns 5 to 9."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_optx as ox

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
images, is_old = images / 16, labels < 5
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
lower, upper = keras.layers.Dense(128, "relu", name="lower"), keras.layers.Dense(32, "relu", name="upper")


def with_new_head():
    return keras.Sequential([keras.Input((64,)), lower, upper, keras.layers.Dense(5, name="head")], name="net")


pretrained = with_new_head()
pretrained.compile(ox.AdamW(3e-3), loss)
pretrained.fit(images[is_old], labels[is_old], epochs=5, verbose=0)

lower.trainable = upper.trainable = False
model = with_new_head()
optimizer = ox.AdamW(
    ox.schedules.Warmup(keras.optimizers.schedules.CosineDecay(2e-2, 200), steps=10),
    weight_decay=0.05,
    groups=[ox.Group("head", weight_decay=0.0)],
    guards=[ox.guards.SkipNonFinite(), ox.guards.ClipNorm(1.0)],
)
optimizer.exclude_from_weight_decay(var_names=["bias"])
model.compile(optimizer, loss, metrics=["accuracy"])

x, x_test, y, y_test = train_test_split(images[~is_old], labels[~is_old] - 5, random_state=0)
callbacks = [
    ox.callbacks.LogStats(),
    ox.callbacks.Unfreeze(upper, epoch=2, lr_multiplier=0.5),
    ox.callbacks.Unfreeze(lower, epoch=4, lr_multiplier=0.25),
]
history = model.fit(x, y, epochs=8, validation_data=(x_test, y_test), callbacks=callbacks, verbose=2).history
optimizer.summary()
print(f"Test accuracy with the head alone: {history['val_accuracy'][1]:.3f}")
print(f"Test accuracy: {history['val_accuracy'][-1]:.3f}")
