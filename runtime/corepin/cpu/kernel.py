"""What /proc and /sys say, where any file may be absent or unreadable: numbers, lists and cgroup limits."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """None also for the kernel's two ways of saying "no limit": `max` and -1."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_counters(path: Path) -> dict[str, int]:
    """Lines of `name 12` or `Name: 12 kB`."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def read_cpu_list(path: Path) -> frozenset[int]:
    """A list such as `0-3,8`."""
    spans = (span.partition("-") for span in read_text(path).split(",") if span)
    return frozenset(cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1))


_UNIFIED = ""
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", "run/systemd/container")
_CONTAINER_VARIABLE = re.compile(r"(^|\0)(KUBERNETES_SERVICE_HOST|container)=")
_CONTAINER_GROUP = re.compile(r"kubepods|/ecs/|/lxc[/.]|(docker|libpod|containerd|crio)[-/:][0-9a-f]{12}")


def cpu_quota(root: Path) -> float | None:
    """The tightest quota, in cores, of our group and those above it."""
    return min(filter(None, map(_quota, _groups(root, "cpu"))), default=None)


def memory_limit(root: Path) -> int | None:
    limits: list[int | None] = []
    for group in _groups(root, "memory"):
        limits += [read_number(group / "memory.max"), read_number(group / "memory.limit_in_bytes")]
        # v1 also reports what ancestors impose that a container cannot see.
        limits.append(read_counters(group / "memory.stat").get("hierarchical_memory_limit"))
    return min(filter(None, limits), default=None)


def throttled_seconds(root: Path = Path("/")) -> float | None:
    """How long the tightest CPU quota has held its group back. None where the kernel keeps no count."""
    # A group counts only the throttling of its own quota, not that of an ancestor's.
    for group in sorted(_groups(root, "cpu"), key=lambda group: _quota(group) or float("inf")):
        counters = read_counters(group / "cpu.stat")
        if "throttled_usec" in counters:
            return counters["throttled_usec"] / 1e6
        if "throttled_time" in counters:
            return counters["throttled_time"] / 1e9
    return None


def in_container(root: Path) -> bool:
    return bool(
        any((root / name).exists() for name in _CONTAINER_FILES)
        or _CONTAINER_VARIABLE.search(read_text(root / "proc/self/environ"))
        or _CONTAINER_GROUP.search(read_text(root / "proc/self/cgroup"))
        # The host's top group has no `cgroup.type`, so a top group that has one belongs to a namespace.
        or read_text(root / "sys/fs/cgroup/cgroup.type")
    )


def _quota(group: Path) -> float | None:
    quota, _, period = read_text(group / "cpu.max").partition(" ")
    if not quota:
        quota, period = read_text(group / "cpu.cfs_quota_us"), read_text(group / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else None


def _groups(root: Path, controller: str) -> list[Path]:
    """The folders of our group and of its visible ancestors, ours first."""
    rows = (line.split(":", 2) for line in read_text(root / "proc/self/cgroup").splitlines())
    paths = {name: PurePosixPath(path) for _, names, path in rows for name in names.split(",")}
    hierarchy = controller if controller in paths else _UNIFIED
    path = paths.get(hierarchy, PurePosixPath("/"))
    mounts = list(_mounts(root, hierarchy)) or [("/", f"/sys/fs/cgroup/{hierarchy}")]
    for top, mount_point in mounts:
        if path.is_relative_to(top) and ".." not in path.parts:
            below = path.relative_to(top)
            return [root / mount_point.lstrip("/") / folder for folder in (below, *below.parents)]
    # A group mounted before its namespace was made is listed under a name that we cannot match.
    return [root / mounts[0][1].lstrip("/")]


def _mounts(root: Path, hierarchy: str) -> Iterator[tuple[str, str]]:
    """Each mount of the hierarchy, as the group at its top and its mount point."""
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind == "cgroup2" if hierarchy == _UNIFIED else kind == "cgroup" and hierarchy in options:
            top, mount_point = map(_unescape, mount.split(" ")[3:5])
            yield top, mount_point


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
