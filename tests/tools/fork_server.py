"""Starts Python processes by forking a server that has imported torch and Lightning, which takes about 10 s.

    python fork_server.py serve SOCKET            # until its stdin is closed
    python fork_server.py run SOCKET ARGUMENTS    # like `python ARGUMENTS`, for a script, -m or -c

The client passes its streams, directory, environment and signals to the forked process, and exits with its status.
Killing the client kills that process's group. The package under test is imported after the fork, and the ranks that
Lightning launches are forked too.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
import threading
import traceback

PRELOADED_MODULES = "lightning.pytorch.cli", "torch._dynamo", "torchio", "scipy.spatial.transform", "scipy.stats"
FORWARDED_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
MAX_REQUEST_BYTES = 2**20


def get_client_command(socket_path):
    return [sys.executable, "-I", "-S", __file__, "run", str(socket_path)]


def run_client(socket_path, args):
    request = {
        "args": args,
        "directory": os.getcwd(),
        "environment": dict(os.environ),
        "file_size_limit": resource.getrlimit(resource.RLIMIT_FSIZE),
        "ignored_signals": [number for number in FORWARDED_SIGNALS if signal.getsignal(number) == signal.SIG_IGN],
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(socket_path)
        socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
        pid = int(connection.recv(32))

        def forward_signal(number, frame):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

        for number in FORWARDED_SIGNALS:
            signal.signal(number, forward_signal)
        code = int(connection.recv(32))
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def serve(socket_path):
    """Returns only in a forked process, with its client's connection."""
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # A collection would copy every shared page.
    children = {}  # Each connection's pid.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(socket_path)
        listener.listen()
        print("ready", flush=True)
        while True:
            ready, _, _ = select.select([sys.stdin, listener, *children], [], [], 0.05 if children else None)
            for connection, pid in list(children.items()):
                if connection in ready or sys.stdin in ready:  # Both become readable only by closing.
                    os.kill(pid, signal.SIGKILL)
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(pid, signal.SIGKILL)
                has_exited, status = os.waitpid(pid, os.WNOHANG)
                if has_exited:
                    del children[connection]
                    with connection, contextlib.suppress(ConnectionError):
                        connection.send(b"%d" % os.waitstatus_to_exitcode(status))
            if sys.stdin in ready:
                os._exit(0)
            if listener in ready:
                connection, _ = listener.accept()
                message, streams, *_ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
                if not (pid := os.fork()):
                    for other in children:
                        other.close()
                    return connection, json.loads(message), streams
                children[connection] = pid
                for stream in streams:
                    os.close(stream)


def adopt_client_state(connection, request, streams):
    os.setsid()
    for descriptor, stream in enumerate(streams):
        os.dup2(stream, descriptor)
        os.close(stream)
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    resource.setrlimit(resource.RLIMIT_FSIZE, request["file_size_limit"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in request["ignored_signals"]:
        signal.signal(number, signal.SIG_IGN)
    with connection:
        connection.send(b"%d" % os.getpid())


def reset_libraries(socket_path):
    """Give them the state that a new interpreter would have."""
    import numpy as np
    import torch
    from lightning.fabric.strategies.launchers import subprocess_script as fabric_launcher
    from lightning.fabric.utilities import rank_zero
    from lightning.pytorch.strategies.launchers import subprocess_script as trainer_launcher

    np.random.seed()
    torch.default_generator.seed()
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    get_command = fabric_launcher._basic_subprocess_cmd
    for launcher in (fabric_launcher, trainer_launcher):
        launcher._basic_subprocess_cmd = lambda: [*get_client_command(socket_path), *get_command()[1:]]


def run_program(args):
    option = args.pop(0) if args[0] in ("-m", "-c") else None
    directory = os.getcwd() if option else os.path.dirname(os.path.abspath(args[0]))
    sys.path[:1] = [directory, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = args
    if option == "-m":
        runpy.run_module(args[0], run_name="__main__", alter_sys=True)
    elif option == "-c":
        exec(args[0], {"__name__": "__main__"})
    else:
        runpy.run_path(args[0], run_name="__main__")


def exit_without_finalizing(code):
    """Unloading the modules takes a second, and extensions would report the frozen objects as leaks."""
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code or 0)


def main(action, socket_path, *args):
    if action == "run":
        run_client(socket_path, args)
    connection, request, streams = serve(socket_path)
    adopt_client_state(connection, request, streams)
    reset_libraries(socket_path)
    code = 0
    try:
        run_program(request["args"])
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        traceback.print_exc()
        code = 1
    exit_without_finalizing(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
