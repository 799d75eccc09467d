import psutil
import pytest

from tests.support.daemon import Daemon, wait_until
from tests.support.models import write

FORKING = """
    import multiprocessing, time
    from corepin import TensorSpec

    class Model:
        inputs = [TensorSpec("x", "INT64", [1])]
        outputs = [TensorSpec("pid", "INT64", [1])]

        def __init__(self):
            forking = multiprocessing.get_context("fork")
            with forking.Pool(1) as ended_by_sigterm:
                ended_by_sigterm.apply_async(time.sleep, (1000,))
            self.child = forking.Process(target=time.sleep, args=(1000,))
            self.child.start()

        def run(self, inputs):
            return {"pid": inputs["x"] * self.child.pid}
"""


def child_of(daemon):
    return psutil.Process(int(daemon.infer("m", {"x": [1]})["pid"][0]))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_what_a_model_forks_ends_with_its_worker_and_with_the_daemon(tmp_path, ending):
    with Daemon(write(tmp_path / "m/model.py", FORKING).parent) as daemon:
        first = child_of(daemon)
        daemon.signal_worker("m")
        wait_until(lambda: has_ended(first))
        second = child_of(daemon)
        getattr(daemon.process, ending)()
        wait_until(lambda: has_ended(second))
