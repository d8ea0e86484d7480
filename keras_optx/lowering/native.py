"""What the native lowerings of all frameworks have in common."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

from keras_optx.backends import Variable
from keras_optx.lowering.job import Job, Lowering, Runner
from keras_optx.lowering.portable import PortableJobs
from keras_optx.native.cache import Library


class NativeLowering(Lowering):
    is_native = True
    has_portable_jobs = False
    remark = ""  # For `python -m keras_optx info`.

    @staticmethod
    @abc.abstractmethod
    def library() -> Library:
        """The glue between the framework and the kernels."""

    @staticmethod
    @abc.abstractmethod
    def obstacle_in_context() -> str | None:
        """What rules it out where the step is being called."""

    @staticmethod
    @abc.abstractmethod
    def placement(variables: Sequence[Variable]) -> Hashable:
        """The device that holds the variables, or `None` if it cannot serve them."""

    @classmethod
    @abc.abstractmethod
    def on(cls, device: Any) -> "NativeLowering": ...

    @abc.abstractmethod
    def lower_elementwise(self, job: Job) -> Runner: ...

    def lower(self, job: Job) -> Runner:
        self.has_portable_jobs |= bool(job.program.functions)
        return PortableJobs().lower(job) if job.program.functions else self.lower_elementwise(job)
