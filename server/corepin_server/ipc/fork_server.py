"""The fork server: imports the engine once, then forks each worker, which so starts fast and shares that memory.

Whatever this module imports is in every worker, so it must bring in no event loop and start no thread.
"""

from __future__ import annotations

import gc
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, NoReturn

from corepin.process import kill_at_hangup
from corepin_server.errors import UndeliveredError
from corepin_server.ipc.mailbox import close_all
from corepin_server.ipc.parcel import receive_object, send_object


class _Forked(NamedTuple):
    number: int
    lifeline: int
    """Only this process holds it, so its death ends the fork and all that the fork started."""


def main() -> None:
    """Arguments: the descriptor of a socket that brings commands, then modules to import."""
    # A service manager signals every process at once, but the workers must finish what was accepted.
    signal.signal(signal.SIGTERM, lambda *_: None)
    commands = socket.socket(fileno=int(sys.argv[1]))
    commands.set_inheritable(False)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 1)
    for module in sys.argv[2:]:
        with suppress(ImportError):
            import_module(module)
    # A collection in a fork would touch every inherited object, and so copy its page.
    gc.freeze()
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    forks: dict[int, _Forked] = {}
    with suppress(EOFError, ConnectionError):
        while True:
            readable, _, _ = select.select([commands, wake], [], [])
            if wake in readable:
                wake.recv(4096)
                _reap(commands, forks)
            if commands in readable:
                _obey(commands, forks, nowhere, [commands, wake, waker])
    os._exit(0)


def _reap(commands: socket.socket, forks: dict[int, _Forked]) -> None:
    while forks and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        pid, status = ended
        # What a dead worker started would keep its sockets open, and so hide the death.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        number, lifeline = forks.pop(pid)
        os.close(lifeline)
        send_object(commands, ("exited", number, os.waitstatus_to_exitcode(status)))


def _obey(commands: socket.socket, forks: dict[int, _Forked], nowhere: int, private: list[socket.socket]) -> None:
    try:
        command, number, *details = receive_object(commands)
    except UndeliveredError as error:
        send_object(commands, ("exited", error.label, 1))
        return
    if command == "kill":
        # Only an unreaped fork is signalled, so a pid that was reused is never hit.
        for pid in (pid for pid, fork in forks.items() if fork.number == number):
            os.kill(pid, signal.SIGKILL)
        return
    call, sockets = details
    pipe: tuple[int, ...] = ()
    try:
        watched, lifeline = pipe = os.pipe()
        pid = os.fork()
    except OSError:
        close_all(pipe)
        send_object(commands, ("exited", number, 1))
    else:
        if pid == 0:
            os.dup2(nowhere, 0)
            close_all([nowhere, lifeline, *(fork.lifeline for fork in forks.values()), *(s.detach() for s in private)])
            _run_fork(watched, call, sockets)
        os.close(watched)
        forks[pid] = _Forked(number, lifeline)
        send_object(commands, ("started", number, pid))
    for each in sockets:
        each.close()


def _run_fork(watched: int, call: bytes, sockets: list[socket.socket]) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        kill_at_hangup(watched, os.getpid())
        hangup = select.poll()
        hangup.register(watched)
        if hangup.poll(0):
            os._exit(code)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        output, *given = sockets
        with output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        function, args = pickle.loads(call)
        function(*given, *args)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
