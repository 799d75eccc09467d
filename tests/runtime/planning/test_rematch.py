import pytest

from corepin.engines import Backend
from corepin.errors import RunError
from corepin.guard import DivertedError
from corepin.planning import trial
from corepin.planning.race import fastest
from corepin.running.target import Target
from corepin.schedule import EngineName, ForwardType


@pytest.mark.parametrize(("error", "wins"), [(RunError("it crashed"), False), (DivertedError("it is empty"), True)])
def test_a_close_winner_that_fails_in_its_rematch_loses(monkeypatch, error, wins):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(trial, "call_for", fail)
    baseline = trial.Trial(Target(Backend(EngineName.ONNXRUNTIME, ForwardType.CPU)), 1.0)
    close = trial.Trial(Target(Backend(EngineName.OPENVINO, ForwardType.CPU)), 0.8)
    assert fastest([trial.rematch(None, close, baseline, None, None, 1.0)], baseline) == (close if wins else baseline)
