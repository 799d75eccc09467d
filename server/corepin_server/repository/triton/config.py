"""A model's `config.pbtxt`, read and checked."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from google.protobuf import text_format

from corepin.datatype import Array
from corepin.errors import ConfigError, LoadError, near_match, quote, summarize
from corepin.signature import Signature
from corepin_server.proto import POOL, pb
from corepin_server.repository.files import fingerprint, inside
from corepin_server.repository.triton import rules
from corepin_server.repository.triton.view import WARMUP_FOLDER, View, make_view, warmup_inputs

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.]+""")
_CONSTANT = re.compile(r"(?:type|kind|format)_\w+|priority_(?:default|max|min)|reject|delay", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"([0-9]+)\.0*")
_NO_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(.*)"')
_NO_VALUE = re.compile(r'Enum type "([\w.]+)" has no value named (.*)\.')


@dataclass(frozen=True)
class TritonConfig:
    path: Path
    serialized: bytes = field(repr=False)
    """Messages of a private descriptor pool cannot be pickled."""
    max_batch_size: int
    """Above 0, the most rows that one request may have."""
    unbatched: bool
    """Shapes are declared with no batch dimension. A file that declares none leaves that to the model."""
    ignored: tuple[str, ...]
    """Settings that only tune Triton."""
    implied: tuple[tuple[str, object], ...]
    model_filename: str | None
    suffixes: tuple[str, ...]
    label_files: Mapping[str, str]
    warmup_files: tuple[str, ...]
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    """By output name."""
    digest: str = ""
    """Of the configuration and its labels."""
    warmup_mark: str = ""
    """The fingerprint of the warm-up files when the configuration was read."""

    @property
    def warmup_paths(self) -> list[Path]:
        return [self.path.parent / name for name in self.warmup_files]

    def message(self) -> pb.ModelConfig:
        """A fresh copy."""
        return pb.ModelConfig.FromString(self.serialized)

    def wanted_versions(self, present: list[int]) -> list[int]:
        policy = self.message().version_policy
        match policy.WhichOneof("policy_choice"):
            case "all":
                return present
            case "specific":
                return sorted(set(policy.specific.versions))
        return present[-(policy.latest.num_versions or 1) :]

    def view(self, signature: Signature, keep: Collection[str] = ()) -> View:
        """How clients see a model with this `signature`. Outputs that are neither listed nor in `keep` are hidden."""
        try:
            return make_view(self.message(), signature, keep)
        except ConfigError as error:
            raise LoadError(f"{self.path}: {error}") from None

    def warmup(self, signature: Signature) -> list[dict[str, Array]]:
        """The `model_warmup` samples, as the engine takes them; `signature` is the engine's too."""
        # A worker that replaces a dead one must not fail on data that was meant for a later load.
        if self.warmup_mark != fingerprint(self.warmup_paths, None):
            return []
        try:
            return warmup_inputs(self.message(), self.view(signature), self.path.parent)
        except ConfigError as error:
            raise LoadError(f"{self.path}: {error}") from None


def read_triton_config(path: Path, text: bytes) -> TritonConfig:
    config = parse_triton_config(path, text)
    digest = hashlib.sha256(text)
    labels = {}
    for output, name in config.label_files.items():
        file = path.parent / name
        if not file.is_file():
            raise ConfigError(f"{path}: label_filename {quote(name)} is not a file in the model's folder")
        content = file.read_bytes()
        digest.update(content)
        try:
            labels[output] = parse_labels(content)
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None
    return replace(config, labels=labels, digest=digest.hexdigest(), warmup_mark=fingerprint(config.warmup_paths, None))


@lru_cache(maxsize=4096)
def parse_triton_config(path: Path, text: bytes) -> TritonConfig:
    """Opens no file, so the labels are left out."""
    try:
        config = parse_model_config(text)
        rules.check_supported(config)
        filename = config.default_model_filename
        return TritonConfig(
            path=path,
            serialized=config.SerializeToString(deterministic=True),
            max_batch_size=config.max_batch_size,
            unbatched=not config.max_batch_size and any(tensor.dims for tensor in config.input),
            ignored=tuple(dict.fromkeys(rules.ignored_settings(config))),
            implied=tuple(rules.implied_settings(config)),
            model_filename=_relative("default_model_filename", filename) if filename else None,
            suffixes=rules.model_suffixes(config),
            label_files={
                output.name: _relative("label_filename", output.label_filename)
                for output in config.output
                if output.label_filename
            },
            warmup_files=tuple(
                f"{WARMUP_FOLDER}/{_relative('input_data_file', tensor.input_data_file)}"
                for sample in config.model_warmup
                for _, tensor in sorted(sample.inputs.items())
                if tensor.HasField("input_data_file")
            ),
        )
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _relative(key: str, written: str) -> str:
    if (name := inside(written)) is None:
        raise ConfigError(f"{key} {quote(written)} must be a relative path inside the model's folder")
    return name


def parse_model_config(text: bytes) -> pb.ModelConfig:
    try:
        return text_format.Parse(_TOKEN.sub(_usual_spelling, _decode(text)), pb.ModelConfig())
    except text_format.ParseError as error:
        line = f"line {error.GetLine()}: " if error.GetLine() else ""
        raise ConfigError(f"{line}{_explain(str(error))}") from None


@lru_cache(maxsize=256)
def parse_labels(text: bytes) -> tuple[str, ...]:
    """A line's place is its class, so empty lines count."""
    lines = _decode(text).rstrip()
    return tuple(line.strip() for line in lines.split("\n")) if lines else ()


def _decode(text: bytes) -> str:
    try:
        return re.sub(r"\r\n?", "\n", text.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = text.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None


def _usual_spelling(token: re.Match[str]) -> str:
    """Protobuf takes neither `type_fp32`, `TRUE` nor `8.0`. Strings and comments are tokens too, and stay."""
    word = token[0]
    if _CONSTANT.fullmatch(word):
        return word.upper()
    if word.lower() in ("true", "false"):
        return word.lower()
    whole = _WHOLE_NUMBER.fullmatch(word)
    return whole[1] if whole else word


def _explain(message: str) -> str:
    if unknown := _NO_FIELD.search(message):
        fields = POOL.FindMessageTypeByName(unknown[1]).fields_by_name
        return f"unknown field {quote(unknown[2])}{near_match(unknown[2], fields)}, expected one of {', '.join(fields)}"
    if unknown := _NO_VALUE.search(message):
        values = POOL.FindEnumTypeByName(unknown[1]).values_by_name
        return f"{quote(unknown[2])} is not one of {', '.join(values)}"
    problem = summarize(ValueError(re.sub(r"^\d+:\d+ : ", "", message)))
    return f"not valid protobuf text: {quote(problem, limit=400)[1:-1]}"
