"""Changing one object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def overriding(target: object, **attributes: Any) -> Iterator[None]:
    """A scope in which `target` has these attributes or methods. Its class stays as it is, and Keras tracks none."""
    own = vars(target)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - earlier.keys():
            own.pop(name, None)
        own.update(earlier)
