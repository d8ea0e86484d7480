"""Runs the tests that Keras keeps for its optimizers against ours: `keras_suite.py KERAS_CHECKOUT [PYTEST OPTIONS]`.

The checkout must be of the Keras that is installed. They are copied to a temporary folder.
docs/testing.md explains each one that fails.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Before the tests import them, Keras's classes are replaced in every module that offers them.
CONFTEST = """
import sys
import keras, keras.src.testing, keras_optx

for name in set(keras_optx.optimizers.__all__) & set(dir(keras.optimizers)) | {"LossScaleOptimizer"}:
    stock, ours = getattr(keras.optimizers, name), getattr(keras_optx, name)
    keras.src.optimizers.ALL_OBJECTS_DICT[name.lower()] = ours
    setattr(keras.src.optimizers, name, ours)
    setattr(sys.modules[stock.__module__], name, ours)
    if name != "LossScaleOptimizer":  # Ours refers to Keras's by this name.
        setattr(keras.optimizers, name, ours)
"""


def main(checkout, *options):
    with tempfile.TemporaryDirectory() as folder:
        for test in Path(checkout, "keras", "src", "optimizers").glob("*_test.py"):
            shutil.copy(test, folder)
        Path(folder, "conftest.py").write_text(CONFTEST)
        return subprocess.run([sys.executable, "-m", "pytest", "-q", *options], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
