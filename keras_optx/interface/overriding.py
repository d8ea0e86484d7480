"""Changing one object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def overriding(target: object, **attributes: Any) -> Iterator[None]:
    """A scope in which `target` has these attributes or methods. Its class stays as it is, and Keras tracks none.

    An attribute that other code assigns meanwhile keeps that new value.
    """
    own = vars(target)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in [name for name, value in attributes.items() if name in own and own[name] is value]:
            if name in earlier:
                own[name] = earlier[name]
            else:
                del own[name]
