"""The fork server: imports the engine once, then forks each worker, which so starts fast and shares that memory."""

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
from typing import Any, NoReturn

from corepin.process import die_with_parent
from corepin_server.errors import UndeliveredError
from corepin_server.ipc.messages import receive_object, send_object


def main() -> None:
    """Arguments: modules to import. Commands come on standard input, a socket that closes when the daemon dies."""
    # A service manager signals every process at once, but the workers must finish what was accepted.
    signal.signal(signal.SIGTERM, lambda *_: None)
    commands = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for module in sys.argv[1:]:
        with suppress(ImportError):
            import_module(module)
    # A collection in a child would touch every inherited object, and so copy its page.
    gc.freeze()
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, int] = {}
    with suppress(EOFError, ConnectionError):
        while True:
            readable, _, _ = select.select([commands, wake], [], [])
            if wake in readable:
                wake.recv(4096)
                while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    end_group(ended[0])
                    send_object(commands, ("exited", children.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])))
            if commands in readable:
                _obey(commands, children, [commands, wake, waker])
    for pid in children:
        end_group(pid)
    os._exit(0)


def end_group(pid: int) -> None:
    """Ends a child and what it started. A fork of a dead worker would keep its sockets open, and so hide the death."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _obey(commands: socket.socket, children: dict[int, int], private: list[socket.socket]) -> None:
    try:
        command, number, *details = receive_object(commands)
    except UndeliveredError as error:
        send_object(commands, ("exited", error.label, 1))
        return
    if command == "kill":
        # Only an unreaped child is signalled, so a pid that was reused is never hit.
        for pid in (pid for pid, owner in children.items() if owner == number):
            os.kill(pid, signal.SIGKILL)
        return
    call, sockets = details
    parent = os.getpid()
    try:
        pid = os.fork()
    except OSError:
        send_object(commands, ("exited", number, 1))
    else:
        if pid == 0:
            _become_child(parent, private, call, sockets)
        children[pid] = number
        send_object(commands, ("started", number, pid))
    for each in sockets:
        each.close()


def _become_child(parent: int, private: list[socket.socket], call: bytes, sockets: list[Any]) -> NoReturn:
    code = 1
    try:
        die_with_parent(parent)
        os.setpgid(0, 0)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        output, *given = sockets
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        for each in (*private, output):
            each.close()
        function, args = pickle.loads(call)
        function(*given, *args)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
