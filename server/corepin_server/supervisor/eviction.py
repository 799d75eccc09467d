"""Which session gives way. Pure functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

OVERRIDES_PER_MODEL = 4
OVERRIDES_PER_SERVER = 16


@dataclass(frozen=True)
class Tenant:
    session: int
    model: str
    named: bool
    busy: bool
    last_used: float


def coldest(tenants: Iterable[Tenant]) -> Tenant | None:
    return min((each for each in tenants if not each.busy), key=lambda each: each.last_used, default=None)


def crowding(tenants: Sequence[Tenant], model: str) -> list[Tenant]:
    """The override sessions of which one must go before `model` gets another; none if there is room."""
    overrides = [each for each in tenants if not each.named]
    own = [each for each in overrides if each.model == model]
    if len(own) >= OVERRIDES_PER_MODEL:
        return own
    return overrides if len(overrides) >= OVERRIDES_PER_SERVER else []


def expired(tenants: Iterable[Tenant], idle_since: float) -> list[Tenant]:
    return [each for each in tenants if not each.named and not each.busy and each.last_used < idle_since]
