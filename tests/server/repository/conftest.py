import pytest

from corepin_server.repository import downloads, parse_source, scan


class Clock:
    def __init__(self):
        self.now, self.sleeps = 0.0, []

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Takes the place of time for the waits that a busy server asks for."""
    monkeypatch.setattr(downloads, "time", clock := Clock())
    return clock


@pytest.fixture
def write(tmp_path):
    """Writes a file below tmp_path. A scan parses no model, so most need no real content."""

    def write(name, content="model"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def models(tmp_path, monkeypatch):
    """Scans sources that are written relative to tmp_path."""
    monkeypatch.chdir(tmp_path)
    return lambda *texts: scan([parse_source(text) for text in texts]).models
