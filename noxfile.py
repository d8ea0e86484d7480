"""The core tests on the oldest and the newest TensorFlow and Keras, with each compiler: `nox`."""

import nox

VERSIONS = {"oldest": ["tensorflow==2.19.0", "keras==3.10.0"], "newest": ["tensorflow", "keras"]}
CORE = "conformance sparse inputs training groups guards saving saved_files half rules native replicas remote"


@nox.session
@nox.parametrize("compiler", ["g++", "clang++"], ids=["gcc", "clang"])
@nox.parametrize("versions", list(VERSIONS), ids=list(VERSIONS))
def core(session, versions, compiler):
    session.install("--editable", ".", "pytest", "pytest-xdist", *VERSIONS[versions])
    files = [f"tests/test_{name}.py" for name in CORE.split()]
    environment = {"KERAS_BACKEND": "tensorflow", "CXX": compiler}
    session.run("python", "-m", "keras_optx", "build", env=environment)
    session.run("pytest", "-q", "-n", "2", "-m", "not slow", *files, *session.posargs, env=environment)
