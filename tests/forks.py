"""Fresh processes, forked from one that has imported Keras and done nothing else. That saves seconds each."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

_FORKS = sys.platform == "linux"  # Windows cannot, and macOS's libraries do not survive it.
if _FORKS:
    _CONTEXT = multiprocessing.get_context("forkserver")
    _CONTEXT.set_forkserver_preload(["keras"])


def _main(code, arguments, environment, paths):
    os.setsid()
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["-c", *arguments]
    exec(code, {"__name__": "__main__"})


class _Interpreter(subprocess.Popen):
    """A new one, with the methods of a forked process."""

    def __init__(self, code, arguments, environment, paths):
        environment = {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}
        apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP} if os.name == "nt" else {"process_group": 0}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        super().__init__([sys.executable, "-c", code, *arguments], env=environment, text=True, **pipes, **apart)
        self._copiers = [
            threading.Thread(target=lambda pipe=pipe, path=path: path.write_text(pipe.read()))
            for pipe, path in zip((self.stdout, self.stderr), paths, strict=True)
        ]
        for copier in self._copiers:
            copier.start()

    exitcode = property(subprocess.Popen.poll)

    def join(self, timeout):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
            for copier in self._copiers:
                copier.join()


class Process:
    """Runs `code`. With `cold`, in a new interpreter: for another backend, or where importing is the point."""

    def __init__(self, code, *arguments, cold=False, **environment):
        code, arguments = textwrap.dedent(code), list(map(str, arguments))
        environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        self._folder = tempfile.TemporaryDirectory()
        self._paths = [Path(self._folder.name, name) for name in ("output", "errors")]
        for path in self._paths:
            path.touch()
        from helpers import ON_GPU  # Not in the child, which imports this module.

        if not _FORKS:
            self._process = _Interpreter(code, arguments, environment, self._paths)
            self.pid = self._process.pid
            return
        # CUDA does not survive a fork, and importing Keras starts it.
        if cold or ON_GPU or environment.get("KERAS_BACKEND") != os.environ.get("KERAS_BACKEND"):
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)
            code = f"import os, sys; os.execv(sys.executable, [sys.executable, '-c', {code!r}, *sys.argv[1:]])"
        self._process = _CONTEXT.Process(target=_main, args=(code, arguments, environment, self._paths))
        self._process.start()
        self.pid = self._process.pid

    def communicate(self, timeout=400):
        self._process.join(timeout)
        if self._process.exitcode is None:
            self._process.kill()
            raise subprocess.TimeoutExpired("python", timeout, stderr=self._paths[1].read_text())
        self.returncode = self._process.exitcode
        with self._folder:
            return [path.read_text() for path in self._paths]

    def finish(self):
        output, errors = self.communicate()
        assert self.returncode == 0, f"Exit code {self.returncode}.\n{errors}"
        return output


def run_python(code, *arguments, **options):
    return Process(code, *arguments, **options).finish()


def run_script(path, *arguments, **options):
    code = """
        import os, runpy, sys
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    return run_python(code, path, *arguments, **options)


_IN_A_GROUP = """
    import datetime, os, sys, keras, numpy as np, pytest, torch, keras_optx as ox
    folder, rank = sys.argv[1], int(os.environ["RANK"])
    timeout = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", timeout, world_size=2, rank=rank)
"""


def on_two_processes(code, folder):
    """What each printed. They are a group of PyTorch's, and know `rank` and `folder`."""
    world = {"WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [Process(_IN_A_GROUP + code, folder, RANK=rank, **world) for rank in range(2)]
    return [process.finish() for process in processes]


# Two kinds of step. It prints the lowering, and our warnings.
TRAIN = """
    import warnings, keras, keras_optx as ox
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for optimizer in (ox.SGD(0.5), ox.SGD(0.5, momentum=0.5)):
            w = keras.Variable([1.0])
            optimizer.apply([keras.ops.ones(1)], [w])
            assert w.numpy() == 0.5
    print(optimizer.lowering, *(str(warning.message) for warning in caught if "keras-optx" in str(warning.message)))
"""
