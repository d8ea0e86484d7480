"""One small library for each program, compiled for this CPU."""

import ctypes
import functools

from keras_optx.ir.program import Program
from keras_optx.native import nvrtc
from keras_optx.native.cache import Library
from keras_optx.native.source import kernel_source
from keras_optx.native.toolchain import find_compiler

# No fast-math, since guards depend on NaN and infinity. No contraction, so that results do not depend
# on the CPU or on which optional terms a program holds.
FLAGS = ("-O2", "-fno-math-errno", "-ffp-contract=off")


@functools.cache
def kernel_address(program: Program) -> int:
    """The address of the program's `optx::Kernel`, valid for the life of the process."""
    compiler = find_compiler()
    cpu = compiler.flags_for_this_cpu
    library = Library("kernel", kernel_source(program, "cpu"), compiler, [*FLAGS, *cpu], [compiler.identity(*cpu)])
    return ctypes.addressof(ctypes.c_char.in_dll(library.load(), "optx_kernel"))


def add_cuda_image(library: ctypes.CDLL, program: Program, architecture: int) -> None:
    """Compiles the program for a GPU, and hands it to a library that holds the launcher."""
    image = nvrtc.image(program, architecture)
    library.optx_add_cuda_image.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_int64]
    library.optx_add_cuda_image(kernel_address(program), architecture, image, len(image))
