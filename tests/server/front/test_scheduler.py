import asyncio
from time import monotonic

import pytest

from corepin.errors import LoadError, RunError
from corepin_server.errors import SessionGoneError, UnavailableError, UndeliveredError
from corepin_server.front.scheduler import Scheduler
from corepin_server.protocol.form import check_form
from corepin_server.telemetry.stats import ModelStats
from tests.server.front.rig import FAST, REFERENCE, Request, Supervisor, on_a_loop, until

PLAIN = str(REFERENCE)


class Rig(Supervisor):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.stats = ModelStats()
        self.scheduler = Scheduler("echo", self.session, self, self.stats, 60.0)

    def ask(self, value, width=1, priority=Request.priority):
        request = Request(value, width)
        request.form, request.stats = check_form("echo", self.session, 0, request.heads, ()), self.stats
        request.queued, request.priority = monotonic(), priority
        self.scheduler.enqueue(request)
        return request

    async def answer(self, target=REFERENCE):
        batch = await self.worker(target).take()
        batch.answer()
        return batch.values

    async def kill_idle(self, target):
        self.worker(target).die()
        await until(lambda: not any(outlet.channel for outlet in self.scheduler._outlets()))

    async def crash(self, target=REFERENCE):
        batch = (await self.worker(target).take()).start()
        self.worker(target).die()
        return batch.values


@on_a_loop
async def test_requests_that_wait_for_a_lane_share_a_batch_in_order_of_priority():
    rig = Rig()
    first, running = rig.ask(0), await rig.worker().take()
    others = [rig.ask(1), rig.ask(2, priority=5), rig.ask(3, priority=1)]
    running.answer()
    assert await rig.answer() == [3, 2, 1]
    assert await asyncio.gather(first, *others) == [(value, PLAIN) for value in range(4)]


@on_a_loop
async def test_a_withdrawn_request_leaves_its_line_or_is_flagged_at_the_worker():
    rig = Rig()
    _, sent = rig.ask(1), rig.ask(2)
    batch = await rig.worker().take()
    waiting, _ = rig.ask(3), rig.ask(4)
    rig.scheduler.withdraw(sent)
    rig.scheduler.withdraw(waiting)
    assert (batch.withdrawn, rig.scheduler.activity().waiting) == ([0, 1], 1)


@on_a_loop
async def test_a_failed_run_goes_to_the_backup_whose_use_is_reported():
    rig = Rig(backup=True)
    request, batch = rig.ask(1), await rig.worker(FAST).take()
    assert rig.scheduler.activity().detour_used == 0
    batch.answer([RunError("no kernel")])
    batch, pending_at = await rig.worker().take(), monotonic()
    assert rig.scheduler.activity().detour_used >= pending_at
    batch.answer()
    assert (await request, request.reason) == ((1, PLAIN), "openvino/cpu failed: no kernel")
    answered_by = monotonic()
    assert pending_at <= rig.scheduler.activity().detour_used <= answered_by


@on_a_loop
async def test_after_a_death_requests_run_alone_and_only_the_killer_fails():
    rig = Rig()
    innocent, killer = rig.ask(1), rig.ask(-1)
    assert [await rig.crash(), await rig.answer(), await rig.crash(), await rig.crash()] == [[1, -1], [1], [-1], [-1]]
    assert (await innocent, "made every worker" in str(await killer)) == ((1, PLAIN), True)


@on_a_loop
async def test_a_model_that_is_not_retry_safe_repeats_only_what_had_not_started():
    rig = Rig(retry_safe=False, batches=False)
    started, waiting = rig.ask(1), rig.ask(2)
    assert [await rig.crash(), await rig.answer()] == [[1], [2]]
    assert ("retry_safe" in str(await started), await waiting) == (True, (2, PLAIN))


@on_a_loop
async def test_a_batch_that_cannot_cross_goes_again_one_by_one():
    rig = Rig()
    small, large = rig.ask(1), rig.ask(2)
    (await rig.worker().take()).drop()
    assert await rig.answer() == [1]
    (await rig.worker().take()).drop()
    assert (await small, type(await large)) == ((1, PLAIN), UndeliveredError)


@on_a_loop
async def test_a_reply_that_is_not_this_batchs_loses_the_worker():
    rig = Rig(retry_safe=False)
    first, batch = rig.ask(1), await rig.worker().take()
    batch.answer()
    await first
    second, _ = rig.ask(2), await rig.worker().take()
    batch.answer()
    assert "died or hung" in str(await second)


@pytest.mark.parametrize("fault", ["cannot start", "never greets"])
@on_a_loop
async def test_with_no_worker_requests_fail_and_the_next_one_tries_again(fault):
    rig = Rig()
    rig.faults[REFERENCE] = [LoadError("damaged")] * (fault == "cannot start")
    rig.worker().greets = False
    assert type(await rig.ask(1)) is UnavailableError
    rig.worker().greets = True
    request = rig.ask(2)
    assert (await rig.answer(), await request) == ([2], (2, PLAIN))


@on_a_loop
async def test_a_primary_that_cannot_start_leaves_its_requests_to_the_backup():
    rig = Rig(backup=True)
    rig.faults[FAST] = [LoadError("damaged")] * 1000
    request = rig.ask(1)
    await rig.answer()
    assert (await request, request.reason) == ((1, PLAIN), "openvino/cpu is down: damaged")


@on_a_loop
async def test_requests_of_a_session_that_has_gone_are_handed_back():
    rig = Rig()
    rig.faults[REFERENCE] = [SessionGoneError()]
    requests = [rig.ask(1), rig.ask(2)]
    assert await rig.scheduler.stranded.get() == requests


@on_a_loop
async def test_moving_to_a_new_worker_waits_for_what_the_old_one_owes():
    rig = Rig()
    old, owed = rig.ask(1), await rig.worker().take()
    del rig.workers[REFERENCE]
    moving = asyncio.create_task(rig.scheduler.reconnect(REFERENCE))
    await until(lambda: rig.connects == 2)
    new = rig.ask(2)
    assert (await rig.answer(), await new, moving.done()) == ([2], (2, PLAIN), False)
    owed.answer()
    await moving
    assert await old == (1, PLAIN)


@pytest.mark.parametrize("step", ["mailbox.memory_file", "mailbox.pickle.dumps", "mailbox.pickle.loads"])
@on_a_loop
async def test_any_exception_on_the_way_to_a_worker_and_back_is_answered_and_logged(step, monkeypatch, caplog):
    def broken(*_, **__):
        raise AttributeError("no such function")

    rig = Rig()
    request = rig.ask(1)
    batch = await rig.worker().take() if step.endswith("loads") else None
    with monkeypatch.context() as patch:
        patch.setattr(f"corepin_server.ipc.{step}", broken)
        if batch:
            batch.answer()
        assert isinstance(await request, UnavailableError | UndeliveredError)
    assert "no such function" in caplog.text
    request = rig.ask(2)
    assert (await rig.answer(), await request) == ([2], (2, PLAIN))


@on_a_loop
async def test_an_idle_channel_that_closes_is_forgotten_until_it_is_needed():
    rig = Rig(backup=True)
    request = rig.ask(1)
    await rig.answer(FAST)
    await request
    await rig.kill_idle(FAST)
    assert rig.connects == 1
    request = rig.ask(2)
    assert (await rig.answer(FAST), await request, request.reason) == ([2], (2, str(FAST)), None)


@on_a_loop
async def test_the_backup_takes_over_from_a_replacement_that_is_slow_to_start(monkeypatch):
    monkeypatch.setattr("corepin_server.front.scheduler._PATIENCE_SECONDS", 0.0)
    rig = Rig(backup=True)
    request = rig.ask(1)
    await rig.answer(FAST)
    await request
    await rig.kill_idle(FAST)
    rig.going.clear()
    request = rig.ask(2)
    assert (await rig.answer(), await request) == ([2], (2, PLAIN))


@on_a_loop
async def test_the_backup_also_takes_over_in_a_front_end_that_never_met_the_dead_worker(monkeypatch):
    monkeypatch.setattr("corepin_server.front.scheduler._PATIENCE_SECONDS", 0.0)
    rig = Rig(backup=True)
    rig.going.clear()
    request = rig.ask(1)
    assert (await rig.answer(), await request) == ([1], (1, PLAIN))


@on_a_loop
async def test_a_primary_that_is_only_too_busy_to_greet_keeps_its_requests(monkeypatch):
    monkeypatch.setattr("corepin_server.front.scheduler._PATIENCE_SECONDS", 0.0)
    rig = Rig(backup=True)
    request = rig.ask(1)
    await rig.answer(FAST)
    await request
    await rig.kill_idle(FAST)
    rig.worker(FAST).pause()
    request = rig.ask(2)
    await until(lambda: rig.connects >= 2)
    rig.worker(FAST).resume()
    assert (await rig.answer(FAST), await request) == ([2], (2, str(FAST)))


@on_a_loop
async def test_a_primary_that_died_at_work_is_found_again_with_no_request_to_prompt_it():
    rig = Rig(backup=True)
    request = rig.ask(1)
    await until(lambda: rig.connects)
    rig.faults[FAST] = [LoadError("damaged"), KeyError("bug")]
    assert (await rig.crash(FAST), await rig.answer(), await request) == ([1], [1], (1, PLAIN))
    await until(lambda: not rig.faults[FAST] and rig.scheduler._primaries[0].channel)
    request = rig.ask(2)
    assert (await rig.answer(FAST), await request, request.reason) == ([2], (2, str(FAST)), None)
