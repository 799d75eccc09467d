"""Recurrent layers, attention, the fused operators of transformers, and If. Loops are not followed."""

from __future__ import annotations

from corepin.graph.rows.flow import USES_ROW_COUNT, Flow, MixingError, broadcast_onto
from corepin.graph.rows.sizes import quotient, unknown, unknowns
from corepin.graph.rows.step import MICROSOFT, Step, rule


@rule("GRU LSTM RNN", rows=(0, 4, 5, 6))
def _recurrent(step: Step) -> list[Flow]:
    batch_first = step.attribute("layout")
    step.require_rows(0 if batch_first else 1, 0, 5, 6)
    step.require_rows(0, 4)
    first, second, _ = step[0].shape
    directions, _, hidden = step[2].shape
    if batch_first:
        return [Flow((first, second, directions, hidden)), *[Flow((first, directions, hidden))] * 2]
    return [Flow((first, directions, second, hidden)), *[Flow((directions, second, hidden))] * 2]


@rule("Attention", rows=(0, 1, 2, 3, 4, 5, 6))
def _attention(step: Step) -> list[Flow]:
    step.require_rows(0, 0, 1, 2, 4, 5, 6)
    query, value = step[0], step[2]
    width = value.shape[-1] if query.rank == 4 or _same_heads(step) else unknown()
    return [Flow((*query.shape[:-1], width)), *(_scores(step, 3) for _ in range(3))]


@rule("RotaryEmbedding", rows=(0, 1, 2, 3))
def _rotary_embedding(step: Step) -> Flow:
    if step.optional(3) is None:
        step.require_rows(0, 0, 1, 2)
    elif step[1].has_rows or step[2].has_rows:
        raise MixingError("picks across rows")
    step.require_rows(0, 0, 3)
    return Flow(step[0].shape)


@rule("RotaryEmbedding", domain=MICROSOFT, rows=(0, 1))
def _fused_rotary_embedding(step: Step) -> Flow:
    # A single position is where every row starts.
    step.require_rows(0, *((0,) if step[1].shape == (1,) else (0, 1)))
    return Flow(step[0].shape)


@rule("Attention", domain=MICROSOFT, rows=(0, 3, 5))
def _fused_attention(step: Step) -> Flow:
    if step.optional(4):
        raise MixingError("keeps a cache, which the analysis does not follow")
    step.require_rows(0, 0, 3)
    _scores(step, 5)
    widths = step.attribute("qkv_hidden_sizes")
    batch, length, _ = step[0].shape
    return Flow((batch, length, widths[2] if widths else quotient(step[1].shape[1], 3) or unknown()))


@rule("MultiHeadAttention", domain=MICROSOFT, rows=(0, 1, 2, 4, 5, 6, 7))
def _multi_head_attention(step: Step) -> list[Flow]:
    if any(step.inputs[8:]):
        raise MixingError("shares a cache between beams, which the analysis does not follow")
    step.require_rows(0, 0, 1, 2, 4, 6, 7)
    value = step.optional(2)
    width = value.shape[2] if value and value.rank == 3 else unknown()
    return [Flow((*step[0].shape[:2], width)), _scores(step, 5), _scores(step, 5)]


@rule("EmbedLayerNormalization", domain=MICROSOFT, rows=(0, 1, 7, 8))
def _embedding_normalization(step: Step) -> list[Flow]:
    step.require_rows(0, 0, 1, 7)
    batch, length = broadcast_onto(step[0].shape, step.optional(8))
    embedded = Flow((batch, length, step[2].shape[1]))
    return [embedded, Flow((batch,)), embedded]


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", domain=MICROSOFT, rows=(0, 1))
def _skip_normalization(step: Step) -> list[Flow | None]:
    step[0].keep_off([-1], "normalises")
    result = Flow(broadcast_onto(step[0].shape, step[1]))
    # A smaller skip is repeated in memory order, which is broadcasting only if rows come first.
    step[0].keep_first()
    return [result, None, None, result]


def _scores(step: Step, bias: int) -> Flow:
    """A [batch, heads, queries, anything] tensor, once the bias is known to fit one."""
    return Flow(broadcast_onto((step[0].shape[0], *unknowns(3)), step.optional(bias)))


def _same_heads(step: Step) -> bool:
    return bool(step.attribute("q_num_heads") == step.attribute("kv_num_heads"))


@rule("If", rows=())
def _if(step: Step) -> list[Flow]:
    if step[0].counts_rows:
        raise MixingError("chooses a branch by the number of rows")
    branches = step.attribute("else_branch"), step.attribute("then_branch")
    condition = step.scalar(0)
    if isinstance(condition, bool):
        return step.follow(branches[condition])
    return [_either(*pair) for pair in zip(*map(step.follow, branches), strict=True)]


def _either(first: Flow, second: Flow) -> Flow:
    if first.counts_rows or second.counts_rows:
        raise MixingError(USES_ROW_COUNT)
    if first.numbered_by or second.numbered_by:
        raise MixingError("has a branch that numbers the rows")
    axis = first.axis
    same_rows = axis == second.axis and (
        axis is None or (first.outer, first.shape[axis]) == (second.outer, second.shape[axis])
    )
    if not same_rows or first.rank != second.rank:
        raise MixingError("has branches whose results differ in shape")
    pairs = zip(first.shape, second.shape, strict=True)
    return Flow(tuple(dim if dim == other else unknown() for dim, other in pairs), outer=first.outer)
