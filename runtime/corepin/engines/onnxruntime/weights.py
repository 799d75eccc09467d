"""One copy of a model's weights for several ONNX Runtime sessions.

Each session has its own thread pool, and would keep its own weights too. Saved once as optimised and packed for this
CPU, they are mapped instead. The files are deleted once the last session has mapped them, so nothing can change them.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from corepin.cache import Cache
from corepin.errors import LoadError
from corepin.model import ModelFile

Opener = Callable[[Path, Any], Any]
"""Opens a session of a file, with these SessionOptions."""
_WORTH_SHARING_BYTES = 8 << 20
_SAVING = {
    "session.optimized_model_external_initializers_file_name": "weights",
    "session.optimized_model_external_initializers_min_size_in_bytes": "4096",
    "session.save_external_prepacked_constant_initializers": "1",
}


class Sessions:
    """Opens a model's sessions. Up to `count` of them share weights, if there is room on disk to arrange that."""

    def __init__(
        self, model: ModelFile, count: int, cache: Cache, settings: Callable[[int], Any], opener: Opener
    ) -> None:
        self._model, self._settings, self._open, self._left = model, settings, opener, count
        self._scratch = cache.scratch(2 * model.size) if count > 1 and model.size >= _WORTH_SHARING_BYTES else None
        if self._scratch is not None:
            saving = settings(1)
            self._packed = Path(self._scratch.name, "model.onnx")
            saving.optimized_model_filepath = str(self._packed)
            for entry in _SAVING.items():
                saving.add_session_config_entry(*entry)
            try:
                opener(model.path, saving)
            except LoadError:
                self._stop_sharing()

    @property
    def are_cheap(self) -> bool:
        """Whether a further session takes little memory."""
        return self._scratch is not None or self._model.size < _WORTH_SHARING_BYTES

    def open(self, threads: int) -> Any:
        from onnxruntime import GraphOptimizationLevel

        if self._scratch is None:
            return self._open(self._model.path, self._settings(threads))
        settings = self._settings(threads)
        settings.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = self._open(self._packed, settings)
        except LoadError:
            self._stop_sharing()
            return self.open(threads)
        self._left -= 1
        if not self._left:
            self._stop_sharing()
        return session

    def _stop_sharing(self) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()
        self._scratch = None
