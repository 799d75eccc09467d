import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from corepin.process import Child
from tests.support.daemon import wait_until

FORKING_PARENT = """if True:
    import os, sys
    from corepin.process import Child

    child = Child(["sleep", "120"])
    if (brief := os.fork()) == 0:
        sys.exit()
    os.waitpid(brief, 0)
    if os.fork() == 0:
        print(child.pid, flush=True)
    sys.stdin.read()
"""


def has_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_fork_of_the_parent_neither_ends_a_child_nor_keeps_it_alive():
    with subprocess.Popen([sys.executable, "-c", FORKING_PARENT], stdin=-1, stdout=-1) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert not has_gone(child)
        parent.kill()
        wait_until(lambda: has_gone(child))


@pytest.mark.parametrize("stopped", [False, True])
def test_a_child_tells_whether_it_is_stopped_and_how_it_ended(stopped):
    child = Child(["sleep", "120"])
    if stopped:
        psutil.Process(child.pid).send_signal(signal.SIGSTOP)
        wait_until(child.is_stopped)
    assert child.is_stopped() == stopped
    child.kill()
    assert (child.wait(), child.is_stopped()) == ("was ended by SIGKILL", False)
