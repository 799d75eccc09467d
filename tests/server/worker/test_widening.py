import threading
from concurrent.futures import ThreadPoolExecutor

from corepin_server.worker.widening import WideLane


def answering(name, entered=None, release=None):
    def run(inputs, outputs):
        if inputs.get("hold"):
            entered.set()
            release.wait()
        return [name]

    return run


def test_a_lone_caller_runs_narrow_until_there_is_a_wide_lane():
    wide = WideLane()
    lane = wide.beside(answering("narrow"))
    assert lane({}, []) == ["narrow"]
    wide.runner = answering("wide")
    assert lane({}, []) == ["wide"]


def test_runs_that_overlap_stay_narrow_until_it_has_been_calm():
    entered, release = threading.Event(), threading.Event()
    wide = WideLane()
    wide.runner = answering("wide", entered, release)
    first, second = wide.beside(answering("first")), wide.beside(answering("second"))
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(first, {"hold": True}, [])
        entered.wait()
        beside_it = second({}, [])
        release.set()
    assert (held.result(), beside_it) == (["wide"], ["second"])
    assert [second({}, [])[0] for _ in range(5)] == ["second"] * 3 + ["wide"] * 2
