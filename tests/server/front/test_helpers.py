import pytest

from corepin_server.errors import UnavailableError
from corepin_server.front.helpers import Helpers
from tests.server.front.rig import Request, Supervisor, on_a_loop


@pytest.mark.parametrize("fault", ["raises", "never greets"])
@on_a_loop
async def test_a_helper_that_cannot_start_fails_the_calls_that_wait_and_the_next_one_tries_again(fault):
    supervisor = Supervisor()
    supervisor.faults["start_helper"] = [AttributeError("no such function")] * 3 * (fault == "raises")
    supervisor.on_batch = lambda _, batch: batch.answer(["decoded"])
    supervisor.worker().greets = False
    helpers = Helpers(supervisor, 1, 2**20)
    with pytest.raises(UnavailableError, match="cannot start a decoder"):
        await helpers.call(Request(0), len, [bytes(8)])
    supervisor.worker().greets = True
    assert await helpers.call(Request(0), len, [bytes(8)]) == "decoded"
