"""Matrix products."""

from __future__ import annotations

from corepin.graph.rows.flow import Flow, MixingError, broadcast, broadcast_onto
from corepin.graph.rows.sizes import Dim, Shape, row_power
from corepin.graph.rows.step import EVERY, MICROSOFT, Step, rule

_SUMS = "sums across rows"


@rule("MatMul", rows=(0, 1))
@rule("FusedMatMul", domain=MICROSOFT, rows=(0, 1))
def _matmul(step: Step) -> Flow:
    if step.attribute("transBatchA") or step.attribute("transBatchB"):
        raise MixingError("transposes batch axes, which the analysis does not follow")
    return Flow(_transposed_product(step, step[0], step[1]))


@rule("Gemm", rows=(0, 1, 2))
@rule("FusedGemm", domain=MICROSOFT, rows=(0, 1, 2))
def _gemm(step: Step) -> Flow:
    return Flow(broadcast_onto(_transposed_product(step, step[0], step[1]), step.optional(2)))


@rule("QGemm", domain=MICROSOFT)
def _quantized_gemm(step: Step) -> Flow:
    step.require_single(1, 2, 7, 8)
    return Flow(broadcast_onto(_transposed_product(step, step[0], step[3]), step.optional(6)))


@rule("MatMulInteger", rows=(0, 1))
def _integer_matmul(step: Step) -> Flow:
    step.require_single(2, *([3] if step[1].has_rows else []))
    return Flow(broadcast_onto(_product(step[0].shape, step[1].shape), step.optional(3)))


@rule("QLinearMatMul", rows=(0, 3))
def _quantized_matmul(step: Step) -> Flow:
    step.require_single(1, 2, 6, 7)
    return Flow(broadcast_onto(_product(step[0].shape, step[3].shape), step[4], step[5]))


@rule("MatMulNBits", domain=MICROSOFT)
def _weight_only_matmul(step: Step) -> Flow:
    return Flow(_product(step[0].shape, (step.attribute("K"), int(step.attribute("N")))))


@rule("Einsum", rows=EVERY)
def _einsum(step: Step) -> Flow:
    terms, kept = einsum_labels(step)
    lengths: dict[str | int, list[Dim]] = {}
    for index, labels in enumerate(terms):
        for label, dim in zip(labels, step[index].shape, strict=True):
            lengths.setdefault(label, []).append(dim)
    if any(row_power(dim) for label, dims in lengths.items() if label not in kept for dim in dims):
        raise MixingError(_SUMS)
    return Flow(tuple(broadcast(*((dim,) for dim in lengths[label]))[0] for label in kept))


def einsum_labels(step: Step) -> tuple[list[list[str | int]], list[str | int]]:
    """A label for each axis of each input, and of the result."""
    left, arrow, right = step.attribute("equation").replace(" ", "").partition("->")
    terms = [_labels(term, step[at].rank - len(term.replace("...", ""))) for at, term in enumerate(left.split(","))]
    if not arrow:
        right = "..." + "".join(sorted(name for name in left if name.isalpha() and left.count(name) == 1))
    return terms, _labels(right, len({label for term in terms for label in term if isinstance(label, int)}))


def _labels(term: str, elided: int) -> list[str | int]:
    """The axes that an ellipsis stands for are numbered from the right, as in broadcasting."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-elided, 0) if ellipsis else ()), *after]


def _transposed_product(step: Step, first: Flow, second: Flow) -> Shape:
    def oriented(shape: Shape, flag: str) -> Shape:
        return (*shape[:-2], *reversed(shape[-2:])) if step.attribute(flag) else shape

    return _product(oriented(first.shape, "transA"), oriented(second.shape, "transB"))


def _product(first: Shape, second: Shape) -> Shape:
    inner, columns = (second[0], ()) if len(second) == 1 else (second[-2], second[-1:])
    if row_power(first[-1]) or row_power(inner):
        raise MixingError(_SUMS)
    return (*broadcast(first[:-2], second[:-2]), *first[-2:-1], *columns)
