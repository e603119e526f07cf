"""Saves each Python that a test starts the ten seconds of importing torch and diffusers.

The new process sends its command line, variables and files to one server that has imported those. A fork of
the server does the work, and the process passes on signals and the exit status. Neither outlives the other.
A test of imports or of the process tree passes `**FRESH`, and gets a process that does its own work.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import re
import runpy
import signal
import socket
import sys
import tempfile
import threading

ADDRESS = "FORK_SERVER"
FRESH = {ADDRESS: ""}
READ_AT_IMPORT = re.compile(r"TORCH(?!INDUCTOR_CACHE_DIR)|AOT_|CXX$|OMP_|SPACES_|CUDA_HOME")
LIBRARIES = (
    *("aotpress.building.run_build", "aotpress.sources.pipeline", "aotpress.cli", "peft", "skimage.metrics"),
    *("diffusers.pipelines.flux.pipeline_flux", "torchao.quantization", "torch._inductor.compile_fx"),
)
_status = 1


def settings(variables):
    return [
        sys.prefix,
        *sorted(f"{name}={each}" for name, each in variables.items() if READ_AT_IMPORT.match(name)),
    ]


def hand_over():
    """Returns only if this process has to do its own work."""
    arguments = sys.orig_argv[1:]
    if not (os.environ.get(ADDRESS) and arguments and re.fullmatch(r"-c|-m|[^-].*", arguments[0])):
        return
    descriptors = [
        each for each in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{each}")
    ]
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(os.environ[ADDRESS])
    request = [settings(os.environ), arguments, dict(os.environ), os.getcwd(), sys.path, descriptors]
    socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
    if not (fork := connection.recv(64)):
        return connection.close()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(int(fork), number))
    if (status := int(connection.recv(64) or 1)) < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve(listener):
    """Returns only in a fork, with the command line that it is to run."""
    ours = settings(os.environ)
    threading.Thread(target=lambda: (sys.stdin.buffer.raw.read(), os._exit(0)), daemon=True).start()
    atexit.register(_end)
    for name in LIBRARIES:
        importlib.import_module(name)
    _compile_once()
    for name in [each for each in sys.modules if each.partition(".")[0] == "aotpress"]:
        del sys.modules[name]  # a test may have another checkout
    gc.collect()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection:
            message, received, *_ = socket.recv_fds(connection, 2**20, 64)
            theirs, *request = json.loads(message or b"[null]")
            if theirs == ours and not os.fork():
                listener.close()
                _supervise(connection, received)
                connection.close()
                return _become(received, *request)
        for each in received:
            os.close(each)


def _compile_once():
    """Inductor's first graph in a process takes seconds longer. The very first also precompiles headers."""
    import aotpress
    import toys

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(sys.stdout):
        os.environ["AOTPRESS_CACHE"] = folder
        aotpress.publish(model := toys.stack(), toys.examples(model), name="toy", to=f"{folder}/store")


def _end():
    """After all other handlers. Taking the libraries apart would take seconds."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(_status)


def _supervise(connection, received):
    """Forks again, and returns only there. The parent reports the end of either side to the other."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (fork := os.fork()):
        return os.setsid()
    for each in received:
        os.close(each)

    def kill():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(OSError):
            os.killpg(fork, signal.SIGKILL)

    with contextlib.suppress(OSError):
        connection.send(b"%d" % fork)
    (watcher := threading.Thread(target=kill)).start()
    with contextlib.suppress(OSError):
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    watcher.join()
    os._exit(0)


def _become(received, arguments, variables, folder, path, descriptors):
    import fcntl

    spare = [fcntl.fcntl(each, fcntl.F_DUPFD, max(descriptors) + 1) for each in received]
    for each in received:
        os.close(each)
    for each, number in zip(spare, descriptors, strict=True):
        os.dup2(each, number)
        os.close(each)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.path[:], tempfile.tempdir = path, None
    sys.stdout.reconfigure(write_through=True, line_buffering=True)
    importlib.reload(sys.modules["huggingface_hub.constants"])
    return arguments


def run(*arguments):
    global _status
    try:
        _run(*arguments)
        _status = 0
    except SystemExit as ending:
        _status = int(ending.code or 0) if isinstance(ending.code, int | None) else 1
        raise


def _run(first, *rest):
    if first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [""]
        sys.modules["__main__"] = main = type(sys)("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv, sys.path[:0] = list(rest), [os.getcwd()]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:0] = [first, *rest], [os.path.dirname(first)]
        runpy.run_path(first, run_name="__main__")


@contextlib.contextmanager
def started(environment):
    """Gives the server's address. It answers once it has made its imports, and ends with this process."""
    import subprocess

    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        script = (
            f"import fork_server as f, socket; f.run(*f.serve(socket.socket(fileno={listener.fileno()})))"
        )
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
        with subprocess.Popen([sys.executable, "-c", script], env=environment | FRESH, **options):
            listener.close()
            yield address
