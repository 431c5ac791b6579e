"""The `adanec` command. Nothing heavy is imported until the arguments have been read."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from types import FrameType

from ..utils.errors import AdanecError, RunInterrupted
from ..utils.opencv import import_opencv

# How long an idle OpenMP thread spin-waits before it sleeps. With libgomp's default of 300,000, commands that
# share cores spend their time slices waiting for each other's descheduled threads.
OPENMP_SPIN_COUNT = 1000


def handle_interrupt(_: int, frame: FrameType | None) -> None:
    """Raises KeyboardInterrupt, or exits at once during an import, which could swallow the exception."""
    # Libraries turn a KeyboardInterrupt during their import into unrelated errors.
    if any("importlib._bootstrap" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
        os._exit(130)
    raise KeyboardInterrupt


def run_command(arguments: Sequence[str] | None) -> int:
    """Parses `arguments`, imports the extensions and the command, and returns its exit status."""
    from ..utils.extensions import import_extension
    from .arguments import build_parser

    args = build_parser().parse_args(arguments)
    # Huge pages for PyTorch's large tensors: page faults otherwise cost as much as light layers do.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    import_opencv()
    for name in args.imports:
        import_extension(name)
    module, function = args.command.split(".")
    # Importing PyTorch creates many objects and no garbage, so collections would only slow it.
    gc.disable()
    try:
        command = getattr(import_module(f"..commands.{module}", __name__), function)
    finally:
        gc.enable()
    return command(args) or 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `adanec` command and returns its exit status. User errors are printed without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) != signal.SIG_IGN
    ):
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        try:
            return run_command(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The pipe is closed, and Python would raise again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except AdanecError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"error: {error.filename or 'A file'}: {error.strerror or error}.", file=sys.stderr)
    except RunInterrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    except KeyboardInterrupt:
        return 130
    return 1


def run_program() -> int:
    """Runs `main` in a process of its own, which can start and exit faster than a host program's."""
    exit_statuses: list[int] = []

    def skip_teardown() -> None:
        """Exits after the other exit handlers. Destroying PyTorch's modules takes as long as a photo does."""
        with suppress(OSError, IndexError):
            sys.stderr.flush()
            os._exit(exit_statuses[0])

    if sys.argv[1:2] == ["remove"]:
        # A user's own code may rely on finalizers.
        if not any(argument.startswith("--im") for argument in sys.argv):
            atexit.register(skip_teardown)
        # Unwinding the stack deletes a partial video.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    exit_statuses.append(main())
    return exit_statuses[0]
