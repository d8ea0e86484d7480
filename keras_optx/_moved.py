"""Where the modules of release 0.1.0 are now. Pickles and users' imports still name the old places."""

import sys
import types

MOVED = {
    "averaging": "engine.averaging",
    "backends.replicas": "backends.tensorflow.replicas",
    "blocks": "state.blocks",
    "counters": "state.counters",
    "declarations": "step.declarations",
    "exclusive": "engine.exclusive",
    "expression": "ir.expression",
    "gradients": "engine.gradients",
    "groups": "settings.groups",
    "hyperparameters": "settings.hyperparameters",
    "keras_internals": "backends.keras_internals",
    "loops": "engine.loops",
    "program": "ir.program",
    "remote": "distribute.tables",
    "remote.lowering": "distribute.tables.lowering",
    "remote.server": "distribute.tables.server",
    "remote.servers": "distribute.tables.client",
    "remote.variable": "distribute.tables.variable",
    "remote.wire": "distribute.tables.wire",
    "reports": "engine.reports",
    "roster": "engine.roster",
    "selection": "settings.selection",
    "store": "state.store",
    "summary": "engine.summary",
    "tracer": "ir.tracer",
}


def add_old_names(package: types.ModuleType) -> None:
    for old, new in MOVED.items():
        if module := sys.modules.get(f"{package.__name__}.{new}"):  # TensorFlow's are absent on other backends.
            parent, _, name = f"{package.__name__}.{old}".rpartition(".")
            sys.modules[f"{parent}.{name}"] = module
            setattr(sys.modules[parent], name, module)
    package.groups.layerwise_decay = package.layerwise_decay
