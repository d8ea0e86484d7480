"""What the native lowerings of all frameworks have in common."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

from keras_optx.backends import Variable
from keras_optx.lowering.job import Job, Lowering, Runner
from keras_optx.lowering.portable import PortableJobs
from keras_optx.native.cache import Library


class NativeHost(abc.ABC):
    """Knows which native lowering a framework has, where."""

    @abc.abstractmethod
    def library(self) -> Library:
        """The glue between the framework and the kernels."""

    def context(self) -> tuple[str | None, Hashable]:
        """What rules it out where the step is being called; and whatever else there decides on the lowering."""
        return None, None

    @abc.abstractmethod
    def placement(self, variables: Sequence[Variable], is_forced: bool) -> Hashable:
        """The place that holds the variables, or `None` if it cannot serve them.

        XLA's own loops may be as fast on a GPU, so a custom call there is made only if it `is_forced`.
        """

    @abc.abstractmethod
    def on(self, place: Any) -> "NativeLowering": ...


class NativeLowering(Lowering):
    is_native = True
    has_portable_jobs = False

    @abc.abstractmethod
    def lower_elementwise(self, job: Job) -> Runner: ...

    def lower(self, job: Job) -> Runner:
        self.has_portable_jobs |= bool(job.program.functions)
        return PortableJobs().lower(job) if job.program.functions else self.lower_elementwise(job)
