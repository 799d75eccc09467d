"""The daemon's two fork servers."""

from __future__ import annotations

from corepin_server.ipc.fork_server import ForkServer

_FOR_WORKERS = ("corepin_server.worker.main", "corepin.engines.onnxruntime", "onnxruntime", "onnx", "numpy.random")
_FOR_PLANNING = (
    *_FOR_WORKERS,
    *(f"corepin.engines.{adapter}" for adapter in ("openvino", "mnn", "mindspore")),
    *("corepin.planning.planner", "corepin.graph.hazards", "corepin.graph.rows"),
    "corepin_server.supervisor.snapshot",
)


class Forks:
    """Planning needs large libraries that serving does not, so it has its own server, which stops when idle."""

    def __init__(self) -> None:
        self.planners = ForkServer(_FOR_PLANNING)
        self.workers = ForkServer(_FOR_WORKERS)

    def start(self) -> None:
        self.planners.start()
        self.workers.start()

    def close(self) -> None:
        self.planners.close()
        self.workers.close()
