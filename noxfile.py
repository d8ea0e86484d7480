"""The core tests of each backend, on the oldest Keras, the newest and one between, with each compiler: `nox`.

`CLANG` names the clang to use, if it is not `clang++`. `nox -s latest` needs Python 3.14, `nox -s arm` checks the
kernels for Arm alone, `nox -s windows` runs under Wine, and `nox -s mlx` covers MLX and OpenVINO.
"""

import os

import nox

WITH_TENSORFLOW = ".[tensorflow]"  # The extra knows which NumPy it can take.
FRAMEWORKS = {
    "oldest": ["keras==3.10.0", "tensorflow==2.19.0", "jax==0.6.0"],
    "between": ["keras==3.13.2", "tensorflow==2.20.0", "jax==0.8.2"],
    "newest": ["keras", "jax"],
}
BACKENDS = ["torch", "jax", "tensorflow"]
FOR_TESTS = ["pytest", "pytest-xdist", "scipy", "matplotlib", "tensorboard"]
TORCH_PEERS = ["prodigyopt", "pytorch_optimizer", "schedulefree"]
COMPILERS = {"gcc": "g++", "clang": os.environ.get("CLANG", "clang++")}
CORE = [f"tests/{name}" for name in ("optimizers", "engine", "step", "settings", "saving", "test_guards.py")]
CORE += ["tests/callbacks", "tests/backends"]
CORE += ["tests/project/test_private_parts.py"]
CORE += ["tests/lowering", "--ignore=tests/lowering/test_cuda.py", "--ignore=tests/lowering/test_machine_code.py"]


@nox.session(reuse_venv=True)
@nox.parametrize("versions", list(FRAMEWORKS), ids=list(FRAMEWORKS))
def core(session, versions):
    session.install("torch==2.13.0")
    session.install("--editable", WITH_TENSORFLOW, *FOR_TESTS, "optax", *TORCH_PEERS, *FRAMEWORKS[versions])
    runs = [(backend, "gcc", CORE) for backend in BACKENDS]
    # A compiler can change only what runs natively.
    runs += [(backend, "clang", [*CORE, "tests/native/test_ops.py", "-k", "native"]) for backend in BACKENDS]
    _run(session, runs)


@nox.session(python="3.14", reuse_venv=True)
@nox.parametrize("backend", BACKENDS, ids=BACKENDS)
def latest(session, backend):
    """What a new install of one backend gets. Older Pythons are not offered the newest JAX."""
    peers = {"torch": TORCH_PEERS, "jax": ["optax"], "tensorflow": []}[backend]
    package = WITH_TENSORFLOW if backend == "tensorflow" else "."
    session.install("--upgrade", "--editable", package, *FOR_TESTS, "keras", backend, *peers)
    _run(session, [(backend, "gcc", CORE)])


@nox.session(reuse_venv=True)
def downstream(session):
    """Our optimizers inside other Keras projects."""
    session.install("torch==2.13.0")
    session.install(
        "--editable", WITH_TENSORFLOW, "pytest", "pytest-xdist", "bayesflow", "keras-rs", *FRAMEWORKS["newest"]
    )
    _run(session, [(backend, "gcc", ["tests/downstream"]) for backend in BACKENDS])


@nox.session(reuse_venv=True)
def mlx(session):
    """Training on MLX, and predicting on OpenVINO and NumPy with what was trained. MLX needs g++ on Linux."""
    plugins = ["keras-mlx", "mlx", "mlx-cpu; sys_platform == 'linux'", "keras-openvino"]
    session.install("--editable", ".", "pytest", "pytest-xdist", "scipy", "jax", *plugins)
    tests = ["tests/backends", "tests/callbacks", "tests/recommendation", "--ignore=tests/callbacks/test_health.py"]
    _run(session, [("mlx", "gcc", tests)])


def _pytest(session):
    return ["pytest", "-q", "-n", "2", "-m", "not slow", *session.posargs]


def _run(session, runs):
    _run_all(
        session,
        [
            ([*_pytest(session), *chosen], {"KERAS_BACKEND": backend, "CXX": COMPILERS[compiler], "XLA_FLAGS": ""})
            for backend, compiler, chosen in runs
        ],
    )


def _run_all(session, runs):
    """It goes on past a failure."""
    failed = []
    for command, environment in runs:
        try:
            session.run(*command, env=environment)
        except nox.command.CommandFailed:
            failed.append(f"`{' '.join(command[:6])}` with {environment}")
    if failed:
        session.error(", ".join(failed))


@nox.session(reuse_venv=True)
def arm(session):
    """It needs `qemu-aarch64`, from Debian's `qemu-user`."""
    session.install("--editable", ".[compiler]", "pytest", "torch==2.13.0")
    session.run("python", "tests/arm/compare.py")


@nox.session(reuse_venv=True)
def windows(session):
    """The wheel for Windows, under Wine. `tests/windows/wine.py` says what that needs."""
    session.install("--editable", ".[wheels]")
    wheel = session.run("python", "tools/wheels.py", "win_amd64", silent=True, stderr=None).splitlines()[-1]
    python = ["python", "tests/windows/wine.py", str(session.cache_dir / "wine")]
    session.run(*python, "--install", wheel)
    _check_and_test(session, python)


@nox.session(reuse_venv=True)
def here(session):
    """An install from source on this system, as the workflow runs it on Windows and macOS."""
    session.install(WITH_TENSORFLOW, *FOR_TESTS, "optax", "torch", *TORCH_PEERS, *FRAMEWORKS["newest"])
    _check_and_test(session, ["python", "-P"])


def _check_and_test(session, python):
    commands = [["keras_optx", "build"], ["keras_optx", "check"], [*_pytest(session), *CORE, "tests/native"]]
    _run_all(session, [([*python, "-m", *c], {"KERAS_BACKEND": backend}) for backend in BACKENDS for c in commands])
