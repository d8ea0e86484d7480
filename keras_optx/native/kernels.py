"""One small library for each program, compiled for this CPU."""

import ctypes
import functools

from keras_optx.native.cache import Library
from keras_optx.native.cpu_source import cpu_source
from keras_optx.native.toolchain import NativeUnavailableError, find_compiler
from keras_optx.program import Program

# No fast-math, since guards depend on NaN and infinity. No contraction, so that results do not depend
# on the CPU or on which optional terms a program holds.
FLAGS = ("-O2", "-fno-math-errno", "-ffp-contract=off")


@functools.cache
def kernel_address(program: Program) -> int:
    """The address of the program's `optx::Kernel`, valid for the life of the process."""
    compiler = find_compiler()
    cpu = compiler.flags_for_this_cpu
    path = Library("kernel", cpu_source(program), compiler, [*FLAGS, *cpu], [compiler.identity(*cpu)]).build()
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "optx_kernel"))
    except (OSError, ValueError) as error:
        raise NativeUnavailableError(
            f"A kernel did not load: {error}. Set KERAS_OPTX_CACHE to a folder from which code may run."
        ) from error
