"""The earlier names of modules that saved pickles and configs name, such as `tests/saved/format_1.pickle`."""

import sys

MOVED = {
    **{name: f"base.{name}" for name in ("loss_scale", "optimizer", "wrapper")},
    **{name: f"functions.{name}" for name in ("batch_norm", "catalogue", "finder", "recipe")},
    **{name: f"settings.{name}" for name in ("groups", "hyperparameters", "selection")},
    "expression": "ir.expression",
    "remote.servers": "distribute.tables.client",
}


def add_old_names() -> None:
    for old, new in MOVED.items():
        if module := sys.modules.get(f"{__package__}.{new}"):  # TensorFlow's is absent on other backends.
            sys.modules[f"{__package__}.{old}"] = module
