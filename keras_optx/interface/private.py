"""Parts of the frameworks that their makers do not promise to keep."""

import functools
import pkgutil
import re
import sys
from typing import Any


class PrivateParts:
    """The private parts that serve one purpose. Each is given as `module:name`, and becomes an attribute on first use.

    Code that can do without them asks for their `absence`. Any other gets that as an error.
    """

    def __init__(self, purpose: str, *checked: str, **used: str) -> None:
        self.purpose = purpose
        self.paths = {path: path for path in checked} | used

    @functools.cached_property
    def absence(self) -> str | None:
        for path in self.paths.values():
            try:
                pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                return describe_absence(self.purpose, re.split("[.:]", path)[0], path.replace(":", "."))
        return None

    def require(self) -> None:
        if self.absence:
            raise NotImplementedError(self.absence)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("paths", ()):
            raise AttributeError(name)
        self.require()
        return vars(self).setdefault(name, pkgutil.resolve_name(self.paths[name]))


def describe_absence(purpose: str, framework: str, part: str) -> str:
    version = f"{framework} {sys.modules[framework].__version__}"
    return f"{version} has no `{part}`, which keras-optx needs for {purpose}. Upgrade keras-optx, or pin {framework}."
