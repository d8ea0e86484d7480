"""Stands in for several machines, with a process for each task. The examples, tests and benchmarks share it.

On real machines, each task gets its own `TF_CONFIG`, and servers run `python -m keras_optx serve`.
"""

import contextlib
import fcntl
import json
import multiprocessing
import os
import runpy
import shutil
import socket
import struct
import subprocess
import sys
import time

_UNSHARE = ["unshare", "--map-root-user", "--net"]


def isolating_command():
    """What runs a command in a network of its own, where that is permitted."""
    works = shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    return _UNSHARE if works else []


def isolate():
    """Goes on in a network that holds only loopback, because TensorFlow's tasks listen on every interface."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] and "LOCAL_CLUSTER_ISOLATED" not in os.environ:
        if command := isolating_command():
            os.execvpe(command[0], [*command, sys.executable, *sys.argv], {**os.environ, "LOCAL_CLUSTER_ISOLATED": ""})
        print("No private network is permitted here, so the tasks can be reached from outside.", file=sys.stderr)
        return
    set_flags, up = 0x8914, 1
    with socket.socket() as probe, contextlib.suppress(PermissionError):
        fcntl.ioctl(probe, set_flags, struct.pack("16sH22x", b"lo", up))


def _free_addresses(count):
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
    return [f"127.0.0.1:{port}" for port in ports]


def serve():
    sys.argv[1:] = ["serve"]
    runpy.run_module("keras_optx", run_name="__main__")


class LocalCluster:
    """`LocalCluster(worker=2, tables=2)`. Tasks are forked, so this process must not have run TensorFlow itself."""

    def __init__(self, **counts):
        isolate()
        free = iter(_free_addresses(sum(counts.values())))
        self.addresses = {kind: [next(free) for _ in range(count)] for kind, count in counts.items()}
        self.processes = {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes.values():
            process.kill()
            process.join()

    def start(self, kind, function=serve, *arguments, only=None):
        for index in range(len(self.addresses[kind])) if only is None else [only]:
            config = {
                "cluster": {job: addresses for job, addresses in self.addresses.items() if job != "tables"},
                "tables": self.addresses.get("tables"),
                "task": {"type": kind, "index": index},
            }
            process = multiprocessing.get_context("fork").Process(target=_task, args=(config, function, arguments))
            process.start()
            self.processes[kind, index] = process

    def wait(self, kind, seconds=300):
        """The exit codes of those tasks, with `None` for one that is still running."""
        own, end = [process for (job, _), process in self.processes.items() if job == kind], time.monotonic() + seconds
        for process in own:
            process.join(max(end - time.monotonic(), 0))
        return [process.exitcode for process in own]

    def run(self, kind, function, *arguments, seconds=300):
        self.start(kind, function, *arguments)
        if set(codes := self.wait(kind, seconds)) != {0}:
            sys.exit(f"The {kind} tasks ended with {codes}.")


def _task(config, function, arguments):
    os.environ.update(TF_CONFIG=json.dumps(config), GRPC_FAIL_FAST="use_caller")
    function(*arguments)
