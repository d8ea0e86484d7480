"""`python -m keras_optx info|check|build|serve`."""

import argparse
import sys

import keras

import keras_optx
from keras_optx import lowering
from keras_optx.commands.check import report
from keras_optx.interface import backend
from keras_optx.native import cache, nvrtc, toolchain


def _on_a_gpu() -> str:
    if (driver := nvrtc.driver_version()) is None:
        return "there is no CUDA driver"
    try:
        versions = f"NVRTC {nvrtc.find().version}, driver {driver // 1000}.{driver % 1000 // 10}"
        return f"native-cuda, once checked, but under XLA only in the mode `native`; {versions}"
    except toolchain.NativeUnavailableError as error:
        return f"{backend.portable_name}; not native because: {error}"


def _print_facts() -> bool:
    """Returns whether a step would be native."""
    mode, obstacle, _ = lowering.situation()
    version = getattr(sys.modules.get(backend.name), "__version__", "")
    facts = {
        "keras-optx": keras_optx.__version__,
        "keras": f"{keras.__version__}, on {backend.name} {version}",
        "mode": mode,
        "cache": str(cache.directory()),
    }
    try:
        compiler = toolchain.find_compiler()
        facts["compiler"] = compiler.run(["--version"]).partition("\n")[0]
        facts["library"] = str(lowering.native_host().library().cached() or "not built yet; the first step builds it")
    except toolchain.NativeUnavailableError as error:
        facts["compiler"], obstacle = "none that works", obstacle or str(error)
    if mode == "portable":
        obstacle = "the mode is `portable`"
    if obstacle:
        facts["lowering"] = f"{'none' if mode == 'native' else backend.portable_name}; not native because: {obstacle}"
    else:
        facts["lowering"] = "native-cpu"
        facts["on a GPU"] = _on_a_gpu()
    for name, fact in facts.items():
        print(f"{name + ':':12}{fact}")
    return not obstacle


def info() -> None:
    """Says what would run here, and why. Builds nothing."""
    _print_facts()


def check() -> None:
    """Compares each way of running a step with Keras's optimizers, and times it. It fails if one differs."""
    has_native = _print_facts()
    if not report(has_native):
        sys.exit("keras-optx: a step does not agree with Keras. Please report all that is printed above.")


def build() -> None:
    """Builds the native code ahead of time, and checks it by taking a step."""
    keras_optx.set_lowering("native")
    variable = keras.Variable([1.0])
    keras_optx.SGD(0.5).apply([keras.ops.ones(1)], [variable])
    if float(variable.numpy()[0]) != 0.5:
        raise toolchain.NativeUnavailableError("The native step gave a wrong result. Please report it.")
    print(f"Our kernels are ready, in {cache.directory()}")


def serve(host: str | None) -> None:
    """Runs the parameter server, worker or table server that TF_CONFIG names, with our ops loaded."""
    from keras_optx.distribute import cluster

    cluster.serve(host)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m keras_optx", description=keras_optx.__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (info, check, build, serve):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    commands.choices["serve"].add_argument("--host", help="where a table server listens (default: 127.0.0.1)")
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("run")(**arguments)
    except (toolchain.NativeUnavailableError, ValueError, OSError, ImportError) as error:
        sys.exit(f"keras-optx: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
