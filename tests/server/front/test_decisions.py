from collections import deque
from types import SimpleNamespace

from corepin.running.batch import BatchPlan
from corepin_server.front.batcher import slow_share, take_batch
from corepin_server.front.form import Form
from corepin_server.supervisor import eviction, policy
from corepin_server.supervisor.watchdog import diagnose


class Waiting:
    def __init__(self, rows=1, key="a", length=0, alone=False):
        self.form, self.size, self.alone = Form(None, (), None, rows, key, length, 8), rows * 100, alone


def batches(requests, most=1024, **plan):
    line, taken = deque(requests), []
    while line:
        taken.append(take_batch(line, BatchPlan(True, "", **{"max_rows": 8, **plan}), most))
    return [sorted(requests.index(each) for each in batch) for batch in taken]


def test_a_batch_stops_at_its_rows_its_bytes_or_its_share():
    assert batches([Waiting(rows) for rows in (3, 4, 2, 20, 1)]) == [[0, 1], [2], [3], [4]]
    assert batches([Waiting() for _ in range(3)], max_bytes=250) == [[0, 1], [2]]
    assert batches([Waiting() for _ in range(3)], most=2) == [[0, 1], [2]]


def test_other_shapes_and_suspects_are_passed_over_and_keep_their_place():
    requests = [Waiting(), Waiting(key="b"), Waiting(alone=True), Waiting(key=None), Waiting(), Waiting(key="b")]
    assert batches(requests) == [[0, 4], [1, 5], [2], [3]]


def test_lengths_are_grouped_and_the_oldest_always_goes_first():
    requests = [Waiting(length=length) for length in (120, 8, 10, 124, 9, 60)]
    assert batches(requests, overhead=20) == [[0, 3], [1, 2, 4], [5]]


def test_the_budget_counts_padding():
    assert len(batches([Waiting(length=n) for n in (9, 9, 9)], overhead=20, max_bytes=8 * 29)) == 1
    assert len(batches([Waiting(length=n) for n in (9, 9, 10)], overhead=20, max_bytes=8 * 29)) == 2


def test_a_slow_device_takes_only_what_it_finishes_in_time():
    assert [slow_share(waiting, 1.0, 6.0) for waiting in (1, 6, 7, 70)] == [0, 0, 1, 10]


def entry(wanted, older=()):
    def versions(numbers):
        return tuple(SimpleNamespace(version=each, fingerprint="new") for each in numbers)

    return SimpleNamespace(versions=versions(wanted), older=versions(older))


def test_a_version_loads_when_new_or_changed_but_not_when_it_failed_as_it_is():
    loads = policy.to_load(entry([1, 2, 3, 4, 5]), {1: "new", 2: "old"}, {3: "new", 4: "old"})
    assert [each.version for each in loads] == [2, 4, 5]


def test_a_version_leaves_only_once_its_successor_works():
    assert policy.to_unload(entry([2], [1]), {1: ""}) == []
    assert policy.to_unload(entry([2, 3], [1]), {1: "", 2: ""}) == []
    assert policy.to_unload(entry([]), {1: ""}) == []
    assert policy.to_unload(entry([2], [1]), {1: "", 2: ""}) == [1]
    assert policy.to_unload(None, {1: ""}) == [1]


def test_overrides_are_limited_per_model_and_across_the_server():
    tenants = [eviction.Tenant(n, f"m{n // 4}", False, n == 0, n) for n in range(16)]
    named = eviction.Tenant(99, "m0", True, False, -1)
    assert eviction.crowding([named, *tenants[:3]], "m0") == []
    assert eviction.coldest(eviction.crowding([named, *tenants[:8]], "m1")).session == 4
    assert eviction.coldest(eviction.crowding([named, *tenants], "other")).session == 1
    assert [each.session for each in eviction.expired([named, *tenants], 3)] == [1, 2]


def test_a_slow_worker_is_not_a_hung_one():
    assert diagnose(running=59, stalled=0, stopped=False, computes=True, run_timeout=60) is None
    assert diagnose(running=30, stalled=30, stopped=False, computes=False, run_timeout=60) is None
    assert "no CPU" in diagnose(running=30, stalled=30, stopped=False, computes=True, run_timeout=60)
    assert "--run-timeout" in diagnose(running=60, stalled=0, stopped=False, computes=False, run_timeout=60)
