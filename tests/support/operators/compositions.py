"""Random compositions of an engine's entries, made by feeding one form's result to another.

For a longer run: python -m tests.support.operators.compositions OPENVINO FIRST_SEED LAST_SEED
That takes in quantised forms too. Chains of roundings can differ by a step with no fault, so judge what it prints.
"""

import random
import sys
from collections import defaultdict
from dataclasses import replace

from corepin.engines import get_engine
from tests.support.operators import trials
from tests.support.operators.forms import GROUPS
from tests.support.operators.terms import Call, Given, Graph, Output

OPSET = 17
_LARGEST = 2**17
_ATTEMPTS = 200


def compositions(backend, seed, count, quantised):
    rng = random.Random(seed)
    names = [name for name in GROUPS if quantised or not name.startswith("quantised")]
    groups = [forms for forms, opset in map(GROUPS.get, names) if opset == OPSET]
    return [_composition(rng, groups, get_engine(backend.engine).operators) for _ in range(count)]


def _composition(rng, groups, entries):
    made, length = [], rng.randint(2, 6)
    for _ in range(_ATTEMPTS):
        form = rng.choice(rng.choice(groups))
        term = rng.choice(form) if isinstance(form, tuple) else form
        copies, waiting = {}, made[-1:]
        for each in rng.sample(inputs := list(Graph([term]).inputs.values()), len(inputs)):
            fitting = [earlier for earlier, shape in waiting or made if _fits(shape, each)]
            if fitting and (waiting or rng.random() < 0.7):
                copies[each], waiting = rng.choice(fitting), []
        if not waiting and (shape := _shape(term := _copy(term, copies), entries)) is not None:
            made.append((term, shape))
        if len(made) == length:
            break
    return tuple(term for term, _ in made if term is made[-1][0] or rng.random() < 0.15)


def _fits(shape, given):
    pairs = zip(shape, given.dims, strict=False)
    return (
        given.kind == "float" and len(shape) == len(given.dims) and all(a == b or isinstance(b, str) for a, b in pairs)
    )


def _copy(term, copies):
    if not isinstance(term, Given | Call | Output):
        return term
    if term not in copies:
        if isinstance(term, Call):
            copies[term] = replace(term, operands=tuple(_copy(each, copies) for each in term.operands))
        else:
            copies[term] = replace(term, call=_copy(term.call, copies)) if isinstance(term, Output) else replace(term)
    return copies[term]


def _shape(term, entries):
    """With None for a length that varies. None unless it is a float that the reference and the engine both take."""
    try:
        graph = Graph([term], OPSET)
        reference = trials.session(graph.model, optimized=False)
        results = [reference.run(None, trials.feed(graph, lengths))[0] for lengths in trials.LENGTHS]
    except Exception:  # ONNX Runtime's errors have no base class of their own.
        return None
    needed, refusals = trials.demands(term, OPSET)
    if refusals or not needed <= entries or any(each.dtype != "float32" or each.size > _LARGEST for each in results):
        return None
    return [dims[0] if len(set(dims)) == 1 else None for dims in zip(*(each.shape for each in results), strict=False)]


def wrong_answers(backend, seed, count=12, quantised=False):
    # Less is eligible in a graph that quantises, and less again if it convolves, so those kinds are kept apart.
    batches = defaultdict(list)
    for form in compositions(backend, seed, count, quantised):
        present = {node.op_type for node in Graph([form], OPSET).model.graph.node}
        batches["QuantizeLinear" in present, {"QuantizeLinear", "Conv"} <= present].append(form)
    return [fault for batch in batches.values() for fault in trials.wrong_answers(backend, batch, OPSET, composed=True)]


if __name__ == "__main__":
    name, first, last = sys.argv[1:]
    for number in range(int(first), int(last) + 1):
        print(number, *wrong_answers(getattr(trials, name), number, quantised=True), sep="\n  ", flush=True)
