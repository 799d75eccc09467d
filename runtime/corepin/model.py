"""A model on disk: its format, the files that belong to it, and their content."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from corepin.cache import Cache, digest_files
from corepin.errors import LoadError, quote
from corepin.schedule import EngineName

if TYPE_CHECKING:
    import onnx
    from google.protobuf.message import Message

ONNX = ".onnx"
REFERENCE_ENGINES = {
    ONNX: EngineName.ONNXRUNTIME,
    ".xml": EngineName.OPENVINO,
    ".mnn": EngineName.MNN,
    ".ms": EngineName.MINDSPORE_LITE,
    ".mindir": EngineName.MINDSPORE_LITE,
    ".py": EngineName.PYTHON,
}


@dataclass(frozen=True)
class ModelFile:
    """Made by `open_model`, so every companion is known to stay inside the model's folder."""

    path: Path
    companions: tuple[str, ...]
    """Weight files, relative to the folder of `path`."""
    digest: str

    @property
    def format(self) -> str:
        return self.path.suffix.lower()

    @property
    def is_onnx(self) -> bool:
        return self.format == ONNX

    @property
    def reference_engine(self) -> EngineName:
        return REFERENCE_ENGINES[self.format]

    @property
    def files(self) -> list[Path]:
        return [self.path, *(self.path.parent / name for name in self.companions)]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def copy_to(self, folder: Path) -> ModelFile:
        for name in (self.path.name, *self.companions):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path.parent / name, folder / name)
        return replace(self, path=folder / self.path.name)

    def without_links(self, cache: Cache) -> ModelFile:
        """The same model as plain files side by side: engines refuse weights that are behind a link."""
        folder = self.path.parent.resolve()
        plain = all(
            file.resolve() == folder / file.relative_to(self.path.parent) and file.stat().st_nlink == 1
            for file in self.files
        )
        if plain or not self.companions:
            return self
        return replace(self, path=cache.entry("staged", (self.digest, self.path.name), self.copy_to) / self.path.name)


def open_model(path: str | os.PathLike[str]) -> ModelFile:
    file = Path(path).absolute()
    suffix = file.suffix.lower()
    if not file.is_file():
        raise LoadError(f"{file} is not a file" if file.exists() else f"{file} does not exist")
    if suffix not in REFERENCE_ENGINES:
        raise LoadError(f"{file} is not a model: its name must end in one of {', '.join(REFERENCE_ENGINES)}")
    try:
        companions = _companions(file, suffix)
        return ModelFile(file, companions, digest_files([file, *(file.parent / name for name in companions)]))
    except OSError as error:
        raise LoadError(f"cannot read {error.filename or file}: {error.strerror}") from None


def read_onnx(path: Path) -> onnx.ModelProto:
    """The model without its external weights."""
    import onnx
    from google.protobuf.message import DecodeError

    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise LoadError(f"{path} is not an ONNX model, or is cut short") from None
    if not model.graph.output:
        raise LoadError(f"{path} is not an ONNX model: it has no graph with outputs")
    return model


def _companions(file: Path, suffix: str) -> tuple[str, ...]:
    if suffix == ONNX:
        return tuple(sorted({_inside_folder(file, location) for location in _external_locations(read_onnx(file))}))
    weights = {".xml": file.with_suffix(".bin"), ".mnn": file.with_name(f"{file.name}.weight")}.get(suffix)
    return (weights.name,) if weights and weights.exists() else ()


def _external_locations(message: Message) -> Iterator[str]:
    # By descriptor, so that tensors in subgraphs, functions, attributes and sparse tensors are all found.
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")  # type: ignore[attr-defined]
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type is not None and descriptor.message_type.name != "ValueInfoProto":
            for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _external_locations(child)


def _inside_folder(file: Path, location: str) -> str:
    written = PurePosixPath(str(location).replace("\\", "/"))
    if written.is_absolute() or ".." in written.parts or not written.parts or "\0" in str(location):
        raise LoadError(f"{file} keeps weights at {quote(location)}; that path must stay inside the model's folder")
    if not (file.parent / written).is_file():
        raise LoadError(f"{file} keeps weights in {quote(location)}, which is not beside it")
    return str(written)
