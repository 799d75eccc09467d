"""The text encoders that scripts/install-exports.sh exports from PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

PREFIX = Path(__file__).parents[2] / ".tools" / "exports"
# The vocabulary of the seeded models. The pretrained ones have more.
VOCABULARY = 2000
POSITIONS = 512


@dataclass(frozen=True)
class Export:
    family: str
    exporter: Literal["dynamo", "script"]
    attention: Literal["sdpa", "eager"]
    head: Literal["bare", "pooled", "sequence", "tokens"]
    # A model on the hub; otherwise the weights are seeded.
    pretrained: str | None = None

    @property
    def name(self):
        return f"{self.family}-{self.exporter}-{self.attention}-{self.head}"

    @property
    def pad_id(self):
        return 1 if self.family in ("mpnet", "roberta") else 0


@dataclass(frozen=True)
class Fused:
    """What onnxruntime's transformer optimizer makes of an export, or of the ONNX file of a model on the hub."""

    name: str
    source: Export | str
    operators: tuple[str, ...]
    pad_id = 0


BERT_DYNAMO = Export("bert", "dynamo", "sdpa", "bare")
BERT_SCRIPT = Export("bert", "script", "eager", "bare")
EXPORTS = (
    BERT_DYNAMO,
    BERT_SCRIPT,
    Export("bert", "dynamo", "eager", "sequence"),
    Export("bert", "script", "sdpa", "pooled"),
    Export("distilbert", "dynamo", "sdpa", "tokens"),
    Export("distilbert", "script", "eager", "sequence"),
    Export("mpnet", "dynamo", "eager", "pooled"),
    Export("mpnet", "script", "eager", "bare"),
    Export("roberta", "dynamo", "eager", "sequence"),
    Export("roberta", "script", "sdpa", "tokens"),
    Export("modernbert", "dynamo", "sdpa", "pooled"),
    Export("modernbert", "script", "eager", "tokens"),
    Export("minilm", "dynamo", "sdpa", "pooled", "sentence-transformers/all-MiniLM-L6-v2"),
    Export("reranker", "script", "sdpa", "sequence", "cross-encoder/ms-marco-MiniLM-L6-v2"),
)
FUSIONS = ("SkipLayerNormalization", "BiasGelu", "EmbedLayerNormalization", "Attention")
FUSED = (
    # The optimizer does not recognise the embeddings or the attention of this one.
    Fused("fused-bert-dynamo", BERT_DYNAMO, FUSIONS[:2]),
    Fused("fused-bert-script", BERT_SCRIPT, FUSIONS),
    Fused("fused-minilm", "Xenova/all-MiniLM-L6-v2", FUSIONS),
)


def model_file(export):
    return PREFIX / export.name / "model.onnx"
