"""Makes the files that `exports` lists, as users make theirs. It needs PyTorch: run scripts/install-exports.sh."""

import re
from contextlib import contextmanager

import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

from tests.support.exports import EXPORTS, FUSED, POSITIONS, VOCABULARY, Export, model_file

SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SETTINGS = {
    "bert": {"intermediate_size": 128, "max_position_embeddings": POSITIONS},
    "distilbert": {"hidden_dim": 128, "max_position_embeddings": POSITIONS},
    # These two count positions from just past the padding id.
    "mpnet": {"intermediate_size": 128, "max_position_embeddings": POSITIONS + 2},
    "roberta": {"intermediate_size": 128, "max_position_embeddings": POSITIONS + 2},
    "modernbert": {"intermediate_size": 128, "max_position_embeddings": POSITIONS}
    | dict.fromkeys(["bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"], 2),
}
QUERY_OR_KEY = re.compile(r"\.(query|key|[qk](_lin)?|Wqkv)\.")
CLASSES = {
    "bare": transformers.AutoModel,
    "pooled": transformers.AutoModel,
    "sequence": transformers.AutoModelForSequenceClassification,
    "tokens": transformers.AutoModelForTokenClassification,
}


class Encoder(torch.nn.Module):
    def __init__(self, model, head):
        super().__init__()
        self.model, self.head = model, head

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, **types)
        if self.head != "pooled":
            return result.to_tuple()
        mask = attention_mask.unsqueeze(-1).expand(result.last_hidden_state.size()).float()
        mean = (result.last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        return (torch.nn.functional.normalize(mean, dim=1),)


def load(export):
    if export.pretrained:
        return CLASSES[export.head].from_pretrained(export.pretrained, attn_implementation=export.attention)
    torch.manual_seed(0)
    settings = SMALL | SETTINGS[export.family] | {"pad_token_id": export.pad_id, "num_labels": 5}
    config = transformers.AutoConfig.for_model(export.family, **settings)
    model = CLASSES[export.head].from_config(config, attn_implementation=export.attention)
    # As initialised, attention is nearly uniform, and exporters drop the zero biases and share the equal scales.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
            else:
                gain = 1.3 if QUERY_OR_KEY.search(name) else 0.7
                weight.normal_(std=gain / weight.shape[1] ** 0.5)
    return model


@contextmanager
def writing(export):
    path = model_file(export)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft.onnx")
    yield str(draft)
    draft.rename(path)


def save_export(export):
    model = load(export)
    ids = torch.arange(10, 34).reshape(2, 12)
    inputs = {"input_ids": ids, "attention_mask": (ids < 30).long()}
    if model.config.model_type == "bert":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    per_text, per_token = {0: "batch"}, {0: "batch", 1: "length"}
    outputs = {
        "bare": {"last_hidden_state": per_token, "pooler_output": per_text},
        # Not "embedding": dynamo gives a tensor that name too, and writes a file that will not load.
        "pooled": {"sentence_embedding": per_text},
        "sequence": {"logits": per_text},
        "tokens": {"logits": per_token},
    }[export.head]
    axes = dict.fromkeys(inputs, per_token)
    if export.exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": axes, "external_data": False, "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes | outputs}
    encoder = Encoder(model, export.head).eval()
    with writing(export) as path:
        torch.onnx.export(
            encoder, tuple(inputs.values()), path, input_names=list(inputs), output_names=list(outputs), **options
        )


def save_fused(fused):
    if isinstance(fused.source, Export):
        source, heads, width = model_file(fused.source), SMALL["num_attention_heads"], SMALL["hidden_size"]
    else:
        config = transformers.AutoConfig.from_pretrained(fused.source)
        source = hf_hub_download(fused.source, "onnx/model.onnx")
        heads, width = config.num_attention_heads, config.hidden_size
    optimized = optimize_model(str(source), "bert", heads, width)
    found = {node.op_type for node in optimized.nodes() if node.domain == "com.microsoft"}
    assert found == set(fused.operators), f"{fused.name} has the fused operators {found}, not {fused.operators}"
    with writing(fused) as path:
        optimized.save_model_to_file(path)


if __name__ == "__main__":
    for each in EXPORTS:
        save_export(each)
    for each in FUSED:
        save_fused(each)
