"""What this process may use of the machine, and how its CPUs relate: by speed, physical core and NUMA node."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from corepin.cpu.kernel import (
    cpu_quota,
    in_container,
    memory_limit,
    read_counters,
    read_cpu_list,
    read_number,
    read_text,
)
from corepin.errors import ConfigError
from corepin.schedule import CpuBindMode

_CPUS = "sys/devices/system/cpu"
_NODES = "sys/devices/system/node"
# Favoured cores of one design boost some 5% above the rest; efficiency cores are 20% or more behind.
_SAME_TIER = 0.9

Tiers = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Cpu:
    id: int
    physical_core: int
    """The lowest id among its SMT siblings."""
    node: int


def read_online(root: Path) -> frozenset[int]:
    """Every CPU of the machine, ours or not. Empty without /sys."""
    return read_cpu_list(root / _CPUS / "online")


def read_topology(root: Path, mask: Sequence[int]) -> tuple[Cpu, ...]:
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in (root / _NODES).glob("node[0-9]*")
        for cpu in read_cpu_list(folder / "cpulist")
    }
    siblings = {cpu: read_cpu_list(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in mask}
    return tuple(Cpu(cpu, min(siblings[cpu], default=cpu), nodes.get(cpu, 0)) for cpu in mask)


def read_tiers(root: Path, mask: Sequence[int]) -> Tiers:
    # x86 kernels can report one capacity for all the cores of a hybrid chip; the frequency still tells them apart.
    for measure in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = {cpu: speed for cpu in mask if (speed := read_number(root / _CPUS / f"cpu{cpu}" / measure))}
        if len(speeds) == len(mask) and len(set(speeds.values())) > 1:
            return _rank(speeds)
    return (tuple(mask),)


def _rank(speeds: Mapping[int, int]) -> Tiers:
    tiers: list[list[int]] = []
    for cpu in sorted(speeds, key=lambda cpu: -speeds[cpu]):
        if not tiers or speeds[cpu] < _SAME_TIER * speeds[tiers[-1][0]]:
            tiers.append([])
        tiers[-1].append(cpu)
    return tuple(tuple(sorted(tier)) for tier in tiers)


_IDENTITY_FIELDS = ("model name", "CPU implementer", "CPU part", "uarch", "flags", "Features", "isa")


@dataclass(frozen=True)
class Machine:
    mask: tuple[int, ...]
    budget: int
    """How many cores' worth of work may run at once."""
    budget_reason: str
    tiers: Tiers
    """The mask by speed, fastest first."""
    default_bind_mode: CpuBindMode
    memory_limit: int
    """Bytes: the smaller of the cgroup limit and physical memory."""
    topology: tuple[Cpu, ...]


def can_pin() -> bool:
    return hasattr(os, "sched_getaffinity") and hasattr(os, "sched_setaffinity")


def detect_machine(cpus: int | None = None, *, root: Path = Path("/"), mask: Iterable[int] | None = None) -> Machine:
    """`cpus` overrules the quota but cannot exceed the mask. `root` is where /proc and /sys are."""
    allowed = tuple(sorted(set(_own_mask() if mask is None else mask)))
    if not allowed:
        raise ConfigError("the CPU mask is empty; it needs at least one core")
    quota = cpu_quota(root)
    budget, reason = _budget(len(allowed), quota, cpus)
    online = read_online(root)
    on_shared_node = quota is None and online <= set(allowed) and in_container(root)
    cores_are_ours = bool(online) and can_pin() and budget == len(allowed) and not on_shared_node
    physical = _physical_memory(root)
    return Machine(
        mask=allowed,
        budget=budget,
        budget_reason=reason,
        tiers=read_tiers(root, allowed),
        default_bind_mode=CpuBindMode.HIGHER_CPU if cores_are_ours else CpuBindMode.NO_BIND,
        memory_limit=min(physical, memory_limit(root) or physical),
        topology=read_topology(root, allowed),
    )


def cpu_identity(root: Path = Path("/")) -> str:
    """The processor's model and instruction sets, for the keys of results that hold only on the same hardware."""
    rows = (line.partition(":") for line in read_text(root / "proc/cpuinfo").splitlines())
    facts = {(key.strip(), value.strip()) for key, _, value in rows}
    values = [value for field in _IDENTITY_FIELDS for key, value in sorted(facts) if key == field]
    return "; ".join([platform.machine(), *(values or [platform.processor()])])


def _budget(allowed: int, quota: float | None, cpus: int | None) -> tuple[int, str]:
    if cpus is not None:
        if cpus < 1:
            raise ConfigError(f"--cpus is {cpus}; it must be at least 1")
        return (cpus, "--cpus") if cpus <= allowed else (allowed, f"affinity mask, below --cpus {cpus}")
    if quota is not None and quota < allowed:
        return max(1, int(quota)), f"cgroup quota of {quota:g}"
    return allowed, "affinity mask"


def _own_mask() -> Iterable[int]:
    # The calling thread's, so that a Session opened on a pinned lane stays within that lane's cores.
    return os.sched_getaffinity(0) if can_pin() else range(os.cpu_count() or 1)


def _physical_memory(root: Path) -> int:
    kibibytes = read_counters(root / "proc/meminfo").get("MemTotal")
    return kibibytes * 1024 if kibibytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
