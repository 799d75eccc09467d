"""Which cores each session's lanes run on. Pure functions: `pinning` carries out the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import TypeVar

from corepin.cpu.machine import Machine
from corepin.errors import ConfigError
from corepin.schedule import CpuBindMode, ScheduleConfig

K = TypeVar("K")
Lane = tuple[int, ...]


@dataclass(frozen=True)
class Demand:
    lanes: int
    num_threads: int
    bind_mode: CpuBindMode | None
    """None takes the machine's default."""
    reserved_cores: int = 0


@dataclass(frozen=True)
class Placement:
    lanes: tuple[Lane, ...]
    reserved: tuple[int, ...]
    bind_mode: CpuBindMode

    @property
    def cores(self) -> tuple[int, ...]:
        return tuple(sorted({cpu for lane in self.lanes for cpu in lane}))


def fit_lanes(machine: Machine, schedule: ScheduleConfig, preferred_threads: int = 1) -> Demand:
    """Fill in what the schedule leaves unset, so that the lanes cover the budget or the reserved cores."""
    cores = min(schedule.reserved_cores or machine.budget, machine.budget)
    wanted = schedule.num_threads or (cores // schedule.lanes if schedule.lanes else preferred_threads)
    threads = max(1, min(wanted, cores))
    return Demand(schedule.lanes or ceil(cores / threads), threads, schedule.cpu_bind_mode, schedule.reserved_cores)


def place(machine: Machine, demands: Mapping[K, Demand], current: Mapping[K, Placement]) -> dict[K, Placement]:
    """A placement for every demand. One in `current` stays unless it no longer fits or less claimed cores are free."""
    _check_reservations(machine, list(demands.values()))
    current = {key: current[key] for key in demands if key in current}
    reservations = _reserve(machine, demands, current)
    taken = {cpu for cores in reservations.values() for cpu in cores}
    shared = [cpu for cpu in machine.mask if cpu not in taken]

    def seat(key: K) -> _Seat:
        reserved, mode = reservations.get(key, ()), _mode(machine, demands[key])
        allocator = Allocator(machine, mode, reserved or shared, len(reserved) or machine.budget - len(taken))
        return _Seat(demands[key], mode, reserved, allocator)

    seats = {key: seat(key) for key in demands}
    placed = {key: placement for key, placement in current.items() if seats[key].holds(placement)}
    claims = _claims(placed.values())
    for key in demands:
        if key not in placed:
            placed[key] = seats[key].fill(claims)
            claims += _claims([placed[key]])
    _spread(seats, placed, claims)
    return {key: placed[key] for key in demands}


@dataclass(frozen=True)
class _Seat:
    """A demand, and the cores that it may choose from."""

    demand: Demand
    mode: CpuBindMode
    reserved: tuple[int, ...]
    allocator: Allocator

    def fill(self, claims: Counter[int]) -> Placement:
        if self.mode is CpuBindMode.NO_BIND:
            lanes = (tuple(self.allocator.pool),) * self.demand.lanes
        else:
            lanes = self.allocator.lanes(self.demand.lanes, self.demand.num_threads, claims)
        return Placement(lanes, self.reserved, self.mode)

    def holds(self, placement: Placement) -> bool:
        if self.mode is CpuBindMode.NO_BIND:
            return placement == self.fill(Counter())
        cores, width = placement.cores, min(self.demand.num_threads, self.allocator.allowance)
        return (
            (placement.bind_mode, placement.reserved) == (self.mode, self.reserved)
            and [len(lane) for lane in placement.lanes] == [width] * self.demand.lanes
            and len(cores) == min(width * self.demand.lanes, self.allocator.allowance)
            and set(cores).issubset(self.allocator.pool)
            and self.allocator.is_best_tiers(cores)
        )


def _spread(seats: Mapping[K, _Seat], placed: dict[K, Placement], claims: Counter[int]) -> None:
    """Move sessions that crowd each other onto cores that came free. Each move lowers the crowding, so this ends."""
    moved = True
    while moved:
        moved = False
        for key, seat in reversed(list(seats.items())):
            if seat.mode is CpuBindMode.NO_BIND:
                continue
            cores = placed[key].cores
            claims.subtract(cores)
            if seat.allocator.has_quieter_core(cores, claims):
                other = seat.fill(claims)
                if sum(claims[cpu] for cpu in other.cores) < sum(claims[cpu] for cpu in cores):
                    placed[key], moved = other, True
            claims.update(placed[key].cores)


def _check_reservations(machine: Machine, demands: list[Demand]) -> None:
    total = sum(demand.reserved_cores for demand in demands)
    others = sum(not demand.reserved_cores for demand in demands)
    asked = f"reserved_cores adds up to {total} and the CPU budget is {machine.budget} ({machine.budget_reason})"
    if total > machine.budget:
        raise ConfigError(f"{asked}; reserve fewer cores or raise the budget")
    if total == machine.budget and others:
        raise ConfigError(f"{asked}, which leaves no core for {others} other session(s); reserve fewer cores")


def _reserve(machine: Machine, demands: Mapping[K, Demand], current: Mapping[K, Placement]) -> dict[K, tuple[int, ...]]:
    reservations = {
        key: placement.reserved
        for key, placement in current.items()
        if len(placement.reserved) == demands[key].reserved_cores
        and placement.bind_mode is _mode(machine, demands[key])
        and set(placement.reserved).issubset(machine.mask)
    }
    for key, demand in demands.items():
        if demand.reserved_cores and key not in reservations:
            free = set(machine.mask).difference(*reservations.values())
            claims = _claims(placement for other, placement in current.items() if other != key)
            allocator = Allocator(machine, _mode(machine, demand), free, demand.reserved_cores)
            # Lane by lane, so that each lane finds its cores within one NUMA node.
            lanes = allocator.lanes(
                ceil(demand.reserved_cores / demand.num_threads),
                demand.num_threads,
                Counter({cpu: claims[cpu] for cpu in free}) + Counter(set(machine.mask) - free),
            )
            reservations[key] = tuple(sorted({cpu for lane in lanes for cpu in lane}))
    return reservations


def _mode(machine: Machine, demand: Demand) -> CpuBindMode:
    return machine.default_bind_mode if demand.bind_mode is None else demand.bind_mode


def _claims(placements: Iterable[Placement]) -> Counter[int]:
    """How many sessions are held to each core. One that may run anywhere claims none."""
    held = (p for p in placements if p.reserved or p.bind_mode is not CpuBindMode.NO_BIND)
    return Counter(cpu for placement in held for cpu in placement.cores)


class Allocator:
    """Picks from `pool` for one session, which may use at most `allowance` distinct cores."""

    def __init__(self, machine: Machine, mode: CpuBindMode, pool: Collection[int], allowance: int) -> None:
        self.pool = sorted(pool)
        self.allowance = min(allowance, len(pool))
        first = 1 if mode is CpuBindMode.MID_CPU else 0
        self._rank = {cpu: (i - first) % len(machine.tiers) for i, tier in enumerate(machine.tiers) for cpu in tier}
        self._physical = {cpu.id: cpu.physical_core for cpu in machine.topology}
        self._node = {cpu.id: cpu.node for cpu in machine.topology}

    def is_best_tiers(self, cores: Collection[int]) -> bool:
        """Whether no core of the pool comes, by tier, before one of `cores`."""
        return self._ranks(cores) == self._ranks(self.pool)[: len(cores)]

    def has_quieter_core(self, cores: Collection[int], claims: Counter[int]) -> bool:
        """Whether one of `cores` could be swapped for a less claimed one of its tier."""
        busiest = {self._rank[cpu]: claims[cpu] for cpu in sorted(cores, key=claims.__getitem__)}
        return any(claims[cpu] < busiest.get(self._rank[cpu], 0) for cpu in set(self.pool).difference(cores))

    def lanes(self, count: int, threads: int, claims: Counter[int]) -> tuple[Lane, ...]:
        """Lanes share cores only once the allowance is used up. `claims` counts the other sessions on each core."""
        width = min(threads, self.allowance)
        own: Counter[int] = Counter()
        physical_load = Counter(self._physical[cpu] for cpu in claims.elements())
        lanes = []
        for _ in range(count):
            lane = self._lane(width, own, claims, physical_load)
            own.update(lane)
            physical_load.update(self._physical[cpu] for cpu in lane)
            lanes.append(tuple(sorted(lane)))
        return tuple(lanes)

    def _lane(self, width: int, own: Counter[int], claims: Counter[int], physical_load: Counter[int]) -> list[int]:
        def best_of(cpus: Iterable[int]) -> list[int]:
            lane: list[int] = []
            left, load, spare = set(cpus), physical_load.copy(), self.allowance - len(own)
            while len(lane) < width and (choices := left if spare else left & own.keys()):
                cpu = min(choices, key=lambda c: (own[c], self._rank[c], claims[c], load[self._physical[c]], c))
                lane.append(cpu)
                left.remove(cpu)
                load[self._physical[cpu]] += 1
                spare -= cpu not in own
            return lane

        def cost(lane: list[int]) -> tuple[object, ...]:
            return (
                sorted((own[cpu], self._rank[cpu]) for cpu in lane),
                len({self._node[cpu] for cpu in lane}),
                sum(claims[cpu] for cpu in lane),
                sum(physical_load[self._physical[cpu]] for cpu in lane),
            )

        anywhere = best_of(self.pool)
        if len({self._node[cpu] for cpu in anywhere}) == 1:
            return anywhere
        nodes = sorted(set(self._node.values()))
        local = [best_of(cpu for cpu in self.pool if self._node[cpu] == node) for node in nodes]
        return min([anywhere, *(lane for lane in local if len(lane) == width)], key=cost)

    def _ranks(self, cores: Iterable[int]) -> list[int]:
        return sorted(self._rank[cpu] for cpu in cores)
