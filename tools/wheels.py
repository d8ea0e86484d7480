"""Builds a wheel for each system, with the host library in it: `./dev wheels [TAG ...]`.

Zig compiles for all of them on any machine. Its C++ library takes minutes for each, which their users are spared.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from keras_optx.interface import system
from keras_optx.native import host_library, toolchain

ROOT = Path(__file__).resolve().parent.parent
TARGETS = {
    "manylinux_2_28_x86_64": ("x86_64-linux-gnu.2.28", system.LINUX),
    "manylinux_2_28_aarch64": ("aarch64-linux-gnu.2.28", system.LINUX),
    "macosx_13_0_arm64": ("aarch64-macos.13.0", system.MACOS),
    "win_amd64": ("x86_64-windows-gnu", system.WINDOWS),
}


def compiler_for(tag: str) -> toolchain.Compiler:
    triple, target = TARGETS[tag]
    return toolchain.Compiler((*toolchain.from_a_wheel().command, "-target", triple), True, target)


def _run(module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], check=True, stdout=subprocess.DEVNULL)


def build(tag: str, folder: Path) -> Path:
    host = host_library.HostLibrary(compiler_for(tag))
    with tempfile.TemporaryDirectory() as aside:
        _run("build", "--wheel", "--no-isolation", "--outdir", aside, ROOT)
        (wheel,) = Path(aside).iterdir()
        _run("wheel", "unpack", "--dest", Path(aside, "unpacked"), wheel)
        (unpacked,) = Path(aside, "unpacked").iterdir()
        shutil.copy(host.build(), unpacked / "keras_optx/native" / host.in_a_wheel.name)
        _run("wheel", "pack", "--dest-dir", aside, unpacked)
        _run("wheel", "tags", "--platform-tag", tag, wheel)
        (tagged,) = Path(aside).glob(f"*-{tag}.whl")
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(tagged, folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tags", nargs="*", default=list(TARGETS), help=f"some of {', '.join(TARGETS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "dist")
    options = parser.parse_args()
    if unknown := set(options.tags) - set(TARGETS):
        parser.error(f"there is no wheel for {', '.join(unknown)}")
    for chosen in options.tags:
        print(build(chosen, options.folder))
