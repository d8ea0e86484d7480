"""Windows's Python under Wine: `wine.py FOLDER --install WHEEL`, and then `wine.py FOLDER [PYTHON ARGUMENTS]`.

It needs Debian's packages `wine` and `wine64`; `micromamba`, to fetch that Python; and the extra `compiler`.
"""

import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

VERSION = "3.12"
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
WANTED = ["pip", "keras", "jax", "optax", "pytest", "pytest-xdist", "scipy", "matplotlib", "tensorboard"]
WANTED += PROJECT["optional-dependencies"]["tensorflow"]  # The extra knows which NumPy it can take.
# Linux's pip would pick the dependencies that pytest and PyTorch have on Linux.
WANTED += ["colorama", "sympy", "networkx", "jinja2", "fsspec"]
WANTED_ALONE = ["torch==2.13.0", "prodigyopt", "pytorch_optimizer", "schedulefree"]
HOME = Path(sys.argv[1]).resolve()
PYTHON = HOME / "py"
PACKAGES = PYTHON / "Lib/site-packages"
ENVIRONMENT = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEPATH": f"Z:{PYTHON};Z:{PYTHON}/Library/bin",
    # Microsoft's own C libraries, which came with Python; and no dialogs.
    "WINEDLLOVERRIDES": "ucrtbase,msvcp140,vcruntime140,vcruntime140_1,concrt140=n,b;mscoree=;mshtml=;winedbg.exe=d",
    "KMP_AFFINITY": "disabled",  # For PyTorch, whose OpenMP would ask for what Wine 8 lacks.
    "LC_ALL": "C.UTF-8",
    "PYTHONSAFEPATH": "1",  # So that the installed package is tested, and not the checkout.
    "PYTHONUNBUFFERED": "1",
    "ZIG_ON_LINUX": str(Path(importlib.util.find_spec("ziglang").origin).with_name("zig")),
}


def wine(*command):
    """Its output goes through a pipe, since Python there does not start with a file in its place."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], env=os.environ | ENVIRONMENT, **streams) as process:
        while text := process.stdout.read1():
            os.write(sys.stdout.fileno(), text)
    if process.returncode:
        sys.exit(process.returncode)


def pip_for_windows(command, *arguments):
    target = ["--platform", "win_amd64", "--python-version", VERSION, "--only-binary=:all:"]
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", *target, *arguments], check=True)


def set_up():
    conda = ["--platform", "win-64", "--channel", "conda-forge", f"python={VERSION}", "pip"]
    subprocess.run(["micromamba", "create", "--yes", "--quiet", "--prefix", PYTHON, *conda], check=True)
    # Wine 8 lacks what these two call, and Python does without them.
    (PYTHON / "DLLs/_wmi.pyd").unlink()
    (PACKAGES / "sitecustomize.py").write_text("import _winapi\ndel _winapi.CopyFile2\n")
    for packages in (WANTED, ["--no-deps", *WANTED_ALONE]):
        pip_for_windows("install", "--no-compile", "--upgrade", "--target", PACKAGES, *packages)
    wine("winecfg", "-v", "win10")


def install(wheel):
    """With Windows's own pip, which decides what else is needed."""
    pip = [PYTHON / "python.exe", "-m", "pip", "install", "--quiet", "--no-index", "--no-compile"]
    with tempfile.TemporaryDirectory() as offered:
        pip_for_windows("download", "--dest", offered, "ziglang", "pywin32", "filelock", "platformdirs")
        wine(*pip, "--find-links", f"Z:{offered}", f"Z:{wheel}")
    wine(*pip, "--force-reinstall", "--no-deps", f"Z:{wheel}")  # One of the same version may be there.
    script = io.BytesIO()
    with zipfile.ZipFile(script, "w") as archive:
        archive.write(Path(__file__).with_name("zig.py"), "__main__.py")
    launcher = (PACKAGES / "pip/_vendor/distlib/t64.exe").read_bytes()
    interpreter = f'#!"Z:{PYTHON}/python.exe" -IS\n'.encode()
    (PACKAGES / "ziglang/zig.exe").write_bytes(launcher + interpreter + script.getvalue())


if sys.argv[2] == "--install":
    if not (HOME / "prefix").exists():
        set_up()
    install(Path(sys.argv[3]).resolve())
else:
    wine(PYTHON / "python.exe", *sys.argv[2:])
