from collections import deque
from types import SimpleNamespace

from corepin.running.batch import BatchPlan
from corepin_server.front.batcher import batch_size, own_lanes, slow_share, take_batch
from corepin_server.protocol.form import Form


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


def size(waiting, sent=(), lanes=4, seconds=1e-3, most=0, speeds_up=True, **request):
    plan = SimpleNamespace(batching=BatchPlan(True, "", max_rows=8, speeds_up=speeds_up), run_seconds=seconds)
    return batch_size(deque(Waiting(**request) for _ in range(waiting)), plan, lanes, dict(enumerate(sent)), most)


BUSY = [[Waiting()]]


def test_heavy_requests_are_spread_over_the_free_lanes_and_quick_ones_go_together():
    assert [size(7, BUSY * busy) for busy in (0, 1, 2)] == [2, 3, 4]
    assert size(7, BUSY * 3) >= 7
    assert size(7, seconds=1e-4) >= 7


def test_with_no_free_lane_only_a_batch_that_cannot_grow_goes_ahead():
    assert [bool(size(waiting, BUSY * 4)) for waiting in (7, 8)] == [False, True]
    assert [bool(size(waiting, BUSY * 4, length=5)) for waiting in (63, 64)] == [False, True]
    assert size(1, BUSY * 4, key=None)
    assert size(8, BUSY * 4, most=3) == 0


def test_no_more_than_two_batches_wait_at_the_worker():
    assert [bool(size(8, BUSY * sent)) for sent in (5, 6)] == [True, False]


def test_a_front_end_counts_on_the_lanes_that_others_leave_and_on_its_fair_share():
    assert [own_lanes(64, others) for others in ([], [2] * 10, [2] * 64, [*range(2, 9)] * 9)] == [64, 54, 32, 8]
    assert own_lanes(2, [2, 3]) == 1


def test_no_second_lane_is_woken_after_a_trivial_batch():
    assert size(3, BUSY, seconds=1e-5) == 0
    assert size(3, [[Waiting(rows=400)]], seconds=1e-5) >= 3


def test_batches_that_save_only_wake_ups_form_only_in_a_long_queue():
    assert [size(waiting, speeds_up=False) for waiting in (1, 15, 16, 40)] == [1, 1, 2, 5]


def test_nothing_runs_beside_a_request_that_must_be_alone():
    assert (size(1, BUSY, alone=True), size(1, [[Waiting(alone=True)]]), size(1, alone=True)) == (0, 0, 1)
