"""Log output: readable on a terminal, one JSON object a line elsewhere."""

from __future__ import annotations

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from corepin.errors import printable


def _context(record: logging.LogRecord) -> dict[str, str]:
    """A library's own records name it as their source."""
    library = "" if record.name.partition(".")[0] == "corepin" else record.name
    defaults = {"model": "", "request_id": "", "source": library}
    return {name: value for name, default in defaults.items() if (value := getattr(record, name, default))}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_context(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        extras = "".join(f" {name}={value}" for name, value in _context(record).items())
        text = printable(record.message + extras)
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():<7} {text}"

    def formatException(self, ei: Any) -> str:  # noqa: N802
        # Indented, so that no line of an error's text can pass for a log line.
        return "\n".join(f"    {printable(line)}" for line in super().formatException(ei).split("\n"))


def set_up_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Readable() if sys.stderr.isatty() else _JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    log = logging.getLogger("corepin")
    log.setLevel(logging.INFO)
    sys.excepthook = lambda _kind, error, _trace: log.critical("ending on an uncaught error", exc_info=error)
    # uvicorn warns once per malformed request, which lets any client fill the log.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
