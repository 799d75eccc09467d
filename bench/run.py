"""Measures one row: starts its servers, checks their answers, and times them in turn."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench import bare, machine, sweep
from bench.load import Load, Timing, check, measure, wait_until_answering
from bench.models import Model
from bench.process import Command, Place, Server, running
from bench.rows import RIVALS, Row
from bench.servers import PEERS, PER_CORE, corepin_command, corepin_folder, peer_command
from bench.wire import BenchError, Wire, http

OPEN_LOOP_SHARE = 0.7
# By whether lengths are mixed: an engine may compile each shape when it first meets it.
WARM_UP_SECONDS = {False: 1, True: 5}
LOW_PRECISION = "schedules: {default: {backend_config: {precision: low}}}\n"
Cells = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Options:
    seconds: int
    rounds: int
    servers: list[str] | None
    corepin_args: list[str]
    corepin_yaml: Path | None
    tuned: Path | None


@dataclass(frozen=True)
class Entrant:
    prepare: Callable[[Place], Command]
    load: Load
    settings: str


def run_row(row: Row, model: Model, options: Options, known_rates: dict[str, float]) -> Cells:
    """`known_rates` are earlier results, which tell the best peer more surely than its short sweep does."""
    cells: Cells = {}
    names = []
    for name in _chosen(row, model, options, known_rates):
        if name == "corepin-low" and not machine.has_half_floats():
            cells[name] = {"skipped": "this CPU has no 16-bit float instructions"}
        elif name == "corepin-int8" and not options.tuned:
            cells[name] = {"skipped": "needs --tuned DIR, the folder that `corepin tune` wrote"}
        else:
            names.append(name)
    entrants = {name: entrant_for(name, row, model, options) for name in names if name != "bare"}
    if row.paced_by:
        pacer = entrant_for(_best_of(RIVALS, row, model, known_rates), row, model, options)
        with timer_for("pacer", pacer, {}) as time_for:
            rate = OPEN_LOOP_SHARE * time_for(options.seconds)["rate"]
        entrants = {name: replace(each, load=replace(each.load, rate=rate)) for name, each in entrants.items()}
    # Servers that are loaded together split the cost of the pages that they share.
    apart = any(target.figure == "memory_mb" for target in row.targets)
    for together in [[name] for name in names] if apart else [names]:
        with ExitStack() as stack:
            timers = {}
            for name in together:
                cell = cells[name] = {"rounds": []}
                timer = _bare_timer(model, cell) if name == "bare" else timer_for(name, entrants[name], cell)
                timers[name] = stack.enter_context(timer)
            for turn in range(options.rounds):
                for name in reversed(together) if turn % 2 else together:
                    cells[name]["rounds"].append(timers[name](options.seconds))
    return cells


def _chosen(row: Row, model: Model, options: Options, known_rates: dict[str, float]) -> list[str]:
    wanted = options.servers or (["corepin", "best"] if row.paced_by else row.servers)
    chosen = set(wanted)
    if "best" in wanted:
        chosen.add(_best_of(row.targets[0].against, row, model, known_rates))
    if "corepin" in wanted:
        chosen.add(row.targets[0].ours)
    return [name for name in row.servers if name in chosen]


def _best_of(names: tuple[str, ...], row: Row, model: Model, known_rates: dict[str, float]) -> str:
    if len(names) == 1:
        return names[0]
    if all(name in known_rates for name in names):
        return max(names, key=known_rates.__getitem__)
    return max(names, key=lambda name: sweep.best(name, row, model).rate)


def entrant_for(name: str, row: Row, model: Model, options: Options) -> Entrant:
    load = Load(model, Wire.STREAM if name == "corepin-stream" else row.wires[0], row.connections)
    if name in PEERS:
        choice = sweep.best(name, row, model)
        prepare = partial(peer_command, name, model, choice.settings)
        return Entrant(prepare, replace(load, wire=choice.wire), str(choice.settings))
    if name == "triton-unbatched":
        return Entrant(partial(peer_command, "triton", model, PER_CORE), load, str(PER_CORE))
    if name == "corepin-int8":
        folder = options.tuned
    elif name == "corepin-low":
        folder = corepin_folder(model, "low", LOW_PRECISION)
    else:
        folder = corepin_folder(model, "default", options.corepin_yaml.read_text() if options.corepin_yaml else None)
    flags = [*(["--engine", "onnxruntime"] if name == "corepin-onnxruntime" else []), *options.corepin_args]
    return Entrant(partial(corepin_command, [f"{model.name}={folder}", *flags]), load, " ".join(flags))


@contextmanager
def timer_for(name: str, entrant: Entrant, cell: dict[str, Any]) -> Iterator[Callable[[int], Timing]]:
    """Starts, checks and warms a server, describes it in `cell`, and keeps it stopped except while it is timed."""
    load = entrant.load
    with running(entrant.prepare) as server:

        def time_for(seconds: int) -> Timing:
            with _blamed_on(name), server.awake():
                return measure(server, load, seconds) | {"memory_mb": server.memory_mb()}

        with _blamed_on(name), server.awake():
            wait_until_answering(server, load)
            if name.startswith("corepin"):
                server.wait_for(lambda: all(each["settled"] for each in _sessions(server)))
            server.settle()
            cell["error"] = check(server, load, low_precision=name in ("corepin-low", "corepin-int8"))
            measure(server, replace(load, rate=None), WARM_UP_SECONDS[load.model.mixed_lengths])
            cell |= {"wire": load.wire, "settings": entrant.settings, "offered_rate": load.rate}
            if name.startswith("corepin"):
                cell["settings"] = f"{_sessions(server)[0]['backend']} {entrant.settings}".strip()
        yield time_for


def _sessions(server: Server) -> list[dict[str, Any]]:
    return json.loads(http(server.place.http_port, "/v2/corepin/sessions")[2])


@contextmanager
def _bare_timer(model: Model, cell: dict[str, Any]) -> Iterator[Callable[[int], Timing]]:
    cell["settings"] = f"a loop a core, batch={model.bare_batch}"
    yield lambda seconds: {"rate": bare.rate(model.path, model.feeds, model.bare_batch, seconds)}


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except (BenchError, OSError) as error:
        raise BenchError(f"{name}: {error}") from error
