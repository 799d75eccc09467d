"""Which cores this process may use, and which of them each session gets."""

from corepin.cpu.kernel import throttled_seconds
from corepin.cpu.machine import Cpu, Machine, cpu_identity, detect_machine
from corepin.cpu.pinning import call_pinned, pin_thread, repin, thread_ids
from corepin.cpu.placement import Demand, Placement, fit_lanes, place

__all__ = [
    "Cpu",
    "Demand",
    "Machine",
    "Placement",
    "call_pinned",
    "cpu_identity",
    "detect_machine",
    "fit_lanes",
    "pin_thread",
    "place",
    "repin",
    "thread_ids",
    "throttled_seconds",
]
