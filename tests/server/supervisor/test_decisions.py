from types import SimpleNamespace

from corepin.errors import LoadError
from corepin_server.errors import UndeliveredError
from corepin_server.supervisor.context import retry_seconds
from corepin_server.supervisor.lifecycle import to_load, to_unload, wanted
from corepin_server.supervisor.room import Tenant, coldest, crowding, expired
from corepin_server.supervisor.watchdog import diagnose


def entry(wanted, older=()):
    def versions(numbers):
        return tuple(SimpleNamespace(version=each, fingerprint="new") for each in numbers)

    return SimpleNamespace(versions=versions(wanted), older=versions(older))


def test_a_version_loads_when_new_or_changed_but_not_when_it_failed_as_it_is():
    loads = to_load(entry([1, 2, 3, 4, 5]), {1: "new", 2: "old"}, {3: "new", 4: "old"})
    assert [each.version for each in loads] == [2, 4, 5]


def test_a_version_leaves_only_once_its_successor_works():
    assert to_unload(entry([2], [1]), {1: "new"}, {}) == []
    assert to_unload(entry([2], [1]), {1: "new"}, {2: "new"}) == []
    assert to_unload(entry([2, 3], [1]), {1: "new", 2: "new"}, {3: "new"}) == []
    assert to_unload(entry([]), {1: "new"}, {}) == []
    assert to_unload(entry([2], [1]), {1: "new", 2: "new"}, {}) == [1]
    assert to_unload(None, {1: "new"}, {}) == [1]


def test_a_broken_version_does_not_send_a_model_back_past_one_that_is_serving():
    assert wanted(entry([3], [1]), {2: "removed"}, {3: "new"}) == [3, 2]
    assert wanted(entry([3], [1, 2]), {1: "new"}, {3: "new"}) == [3, 2]
    assert wanted(entry([3], [1, 2]), {3: "old"}, {3: "new"}) == [3]


def test_overrides_are_limited_per_model_and_across_the_server():
    tenants = [Tenant(n, f"m{n // 4}", False, n == 0, n) for n in range(16)]
    named = Tenant(99, "m0", True, False, -1)
    assert crowding([named, *tenants[:3]], "m0") == []
    assert coldest(crowding([named, *tenants[:8]], "m1")).session == 4
    assert coldest(crowding([named, *tenants], "other")).session == 1
    assert [each.session for each in expired([named, *tenants], 3)] == [1, 2]


def test_a_slow_worker_is_not_a_hung_one():
    assert diagnose(running=59, stalled=0, stopped=False, computes=True, run_timeout=60) is None
    assert diagnose(running=30, stalled=30, stopped=False, computes=False, run_timeout=60) is None
    assert "no CPU" in diagnose(running=30, stalled=30, stopped=False, computes=True, run_timeout=60)
    assert "--run-timeout" in diagnose(running=60, stalled=0, stopped=False, computes=False, run_timeout=60)


def test_retries_back_off_and_a_fault_of_the_model_waits_longer():
    assert [retry_seconds(UndeliveredError(), count) for count in (1, 2, 8, 5000)] == [1, 2, 128, 128]
    assert [retry_seconds(LoadError(), count) for count in (1, 2, 8, 5000)] == [30, 60, 3840, 3840]
