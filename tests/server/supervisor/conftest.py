import pytest

from corepin_server.supervisor import catalog, context, supervisor
from tests.server.supervisor.rig import Rig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_TIDY_SECONDS", 0.005)
    monkeypatch.setattr(catalog, "SETTLE_SECONDS", 0)
    return Rig(tmp_path)


@pytest.fixture
def impatient(monkeypatch):
    """Whatever failed is due for another try almost at once."""
    monkeypatch.setattr(context, "retry_seconds", lambda *_: 0.0001)
