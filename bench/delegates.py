"""What cutting a graph costs: `python -m bench.delegates`."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from corepin import DelegateModel, EngineKernel, ScheduleConfig, Session
from corepin.datatype import Array
from tests.support import real_models

ONE_CORE = ScheduleConfig(num_threads=1, lanes=1)
WARM_UP_ROUNDS = 3


class Thirds:
    """Cuts by node count, wherever that falls: a cut inside a residual block hands on two tensors."""

    def __init__(self, engine: str) -> None:
        self.engine = engine

    def build(self, model: DelegateModel) -> None:
        model.replace(len(model) // 3, 2 * len(model) // 3, EngineKernel(self.engine))


class Times(NamedTuple):
    first: float
    second: float
    ratio: float
    """Second over first."""

    def __str__(self) -> str:
        return f"{self.first * 1e3:.2f} | {self.second * 1e3:.2f}"


def compare(sessions: Sequence[Session], inputs: Mapping[str, Array], rounds: int, cpu_time: bool) -> Times:
    """Median times, and the median ratio of neighbouring runs, which a drift in the machine's speed hardly moves."""
    clock = time.process_time if cpu_time else time.perf_counter
    laps: list[list[float]] = [[], []]
    for turn in range(WARM_UP_ROUNDS + rounds):
        for index in (0, 1) if turn % 2 else (1, 0):
            start = clock()
            answer = sessions[index].infer(inputs)
            laps[index].append(clock() - start)
            if answer.backend != sessions[index].backend or answer.fallback_reason != sessions[index].fallback_reason:
                raise SystemExit(f"a run fell back: {answer.fallback_reason}")
    first, second = (each[WARM_UP_ROUNDS:] for each in laps)
    ratio = statistics.median(b / a for a, b in zip(first, second, strict=True))
    return Times(statistics.median(first), statistics.median(second), ratio)


def layout(session: Session) -> str:
    return " + ".join(f"{part.backend} ({part.nodes})" for part in session.plan.partitions(session.plan.primaries[0]))


def cost_of_cuts(rounds: int, cpu_time: bool) -> None:
    print("| ResNet-18, one image: partitions (nodes) | uncut ms | cut ms | cut / uncut |\n|---|---|---|---|")
    image = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    for engine in ("onnxruntime", "openvino", "mnn"):
        whole = ONE_CORE.with_engine(engine)
        sessions = [Session(real_models.resnet18(), each) for each in (whole, whole.with_delegates([Thirds(engine)]))]
        if reason := sessions[0].fallback_reason or sessions[1].fallback_reason:
            raise SystemExit(reason)
        times = compare(sessions, image, rounds, cpu_time)
        print(f"| {layout(sessions[1])} | {times} | {times.ratio:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a machine that is not quiet")
    arguments = parser.parse_args()
    cost_of_cuts(arguments.rounds, arguments.cpu_time)


if __name__ == "__main__":
    main()
