"""What the library raises. Messages are written for users and carry no tensor data."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable


class CorepinError(Exception):
    """Base of every error that corepin raises on purpose."""


class ConfigError(CorepinError, ValueError):
    """A schedule or a configuration file asks for something that makes no sense."""


class InvalidInputError(CorepinError, ValueError):
    """The caller's tensors are at fault: no backend could answer them."""


class LoadError(CorepinError):
    """A model cannot be read, or a backend cannot load it."""


class BackendUnavailableError(LoadError):
    """The engine or the device is not on this machine."""


class IneligibleError(LoadError):
    """A backend may run too little of the model. The text continues a sentence whose subject is the backend."""


class RunError(CorepinError):
    """A backend failed on inputs that another backend may well answer."""


class RefusedError(RunError):
    """The reference's own share of a split model failed, on nothing but the caller's inputs."""


class OutOfMemoryError(CorepinError):
    """A run needed more memory than it may have."""


def summarize(error: BaseException, limit: int = 400) -> str:
    """One bounded line for a foreign exception, whose text may span a screen."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def printable(text: str) -> str:
    """Control characters escaped, so that users' text stays text in a message, a log or a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(name: object, limit: int = 80) -> str:
    """A caller's word as it may appear in a message: bounded, with control characters escaped."""
    text = str(name)
    shown = printable(text[:limit])
    return f'"{shown}..."' if len(text) > limit else f'"{shown}"'


def near_match(word: str, choices: Iterable[str]) -> str:
    """A suggestion to follow a wrong word in a message, or nothing."""
    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f' (did you mean "{spellings[close[0]]}"?)' if close else ""


_KEPT_OR_NUMBER = re.compile(
    r"""(node "[^"]*"|range \[-?\d+, ?-?\d+\]|Input shape:\{[\d,]*\}|\d+ by \d+|(?:line|partition|error) \d+)"""
    r"|(?<![\w./])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
)


def without_values(message: str) -> str:
    """Every number becomes `#`, unless it is known to be a name, a place, a size or a limit."""
    return _KEPT_OR_NUMBER.sub(lambda found: found[1] or "#", message)
