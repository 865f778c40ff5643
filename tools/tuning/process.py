"""An object that lives in a process of its own, so that it can crash or hang and be replaced."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from ...base.errors import DeviceError

# A new interpreter, not multiprocessing's, which would import the user's script again. TVM imports
# PyTorch if it can, which would cost seconds of the budget. SciPy, later, would trip over the None.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "sys.modules['torch'] = None; import tvm; del sys.modules['torch']; "
    f"from {__name__} import serve; serve(int(sys.argv[2]))"
)


class WorkerError(Exception):
    """The call raised, crashed its process, or ran out of time."""


class Worker:
    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        """Does not wait, so that several can start at once."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [
                sys.executable,
                "-c",
                _START,
                json.dumps(list(map(str, sys.path))),
                str(theirs.fileno()),
            ]
            quiet = subprocess.DEVNULL
            # In a session of its own, it leaves Ctrl-C to us.
            self._process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._connection.send(self._kind)
        self._is_ready = False

    def _receive(self, deadline: float) -> Any:
        if not self._connection.poll(max(deadline - time.monotonic(), 0)):
            raise TimeoutError("it ran out of time")
        return self._connection.recv()

    def wait(self, deadline: float) -> None:
        """Until it has started, and so no longer takes a core from what is being timed."""
        with contextlib.suppress(OSError, EOFError):  # its next call will tell
            self._is_ready = self._is_ready or self._receive(deadline)

    def call(self, method: str, *args: Any, deadline: float) -> Any:
        if not self.is_running:
            self.start()
        try:
            self._is_ready = self._is_ready or self._receive(deadline)
            self._connection.send((method, args))
            succeeded, result, is_spoilt = self._receive(deadline)
        except (OSError, EOFError) as error:
            self.stop()
            raise WorkerError(f"{method}: {str(error) or 'its process died'}") from error
        if is_spoilt:
            self.stop()
        if not succeeded:
            raise WorkerError(result)
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    connection = Connection(descriptor)
    served = connection.recv()()
    connection.send(True)
    while True:
        method, args = connection.recv()
        try:
            reply = True, getattr(served, method)(*args), False
        except Exception as error:
            # After a kernel has failed on a GPU, every later call there fails, until the process ends.
            reason = traceback.format_exception_only(error)[0].strip().splitlines()[0]
            reply = False, reason, isinstance(error, DeviceError)
        connection.send(reply)


def _exit_with_parent(parent: int) -> None:
    """Even from inside a kernel that never returns."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
