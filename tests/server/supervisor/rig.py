"""A real supervisor and real files, with a front end and child processes that do as a test says."""

import asyncio
import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import wraps
from types import SimpleNamespace

from corepin.cpu import detect_machine
from corepin.engines import Backend
from corepin.model import open_model
from corepin.planning.planner import make_plan
from corepin.running.target import Target
from corepin.schedule import EngineName, ForwardType
from corepin_server.errors import SessionGoneError
from corepin_server.ipc.contract import SessionKey
from corepin_server.options import ControlMode, ServeOptions
from corepin_server.supervisor.catalog import Catalog
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.supervisor import Supervisor
from corepin_server.tasks import spawn
from tests.support.models import save_adder, write

REFERENCE = Target(Backend(EngineName.ONNXRUNTIME, ForwardType.CPU))
OTHER = Target(Backend(EngineName.OPENVINO, ForwardType.CPU))
STEPS = {"copy_model": "copy", "make_plan": "plan", "settle_plan": "race", "why_unavailable": "devices"}
_pids = itertools.count(2**22 + 1)  # Above any that the kernel gives out.


def on_a_loop(test):
    @wraps(test)
    def run(rig, **arguments):
        async def main():
            try:
                await asyncio.wait_for(test(rig, **arguments), 30)
            finally:
                await asyncio.wait_for(rig.supervisor.close(), 30)

        asyncio.run(main())

    return run


async def until(condition):
    while not (result := await value if asyncio.iscoroutine(value := condition()) else value):
        await asyncio.sleep(0.002)
    return result


@dataclass
class Refused:
    """The child cannot even be started."""

    error: Exception


class Child:
    def __init__(self, step, model, outcome, answer):
        self.step, self.model, self._outcome, self._answer = step, model, outcome, answer
        self.pid, self.exited = next(_pids), asyncio.get_running_loop().create_future()

    async def report(self):
        try:
            if isinstance(self._outcome, asyncio.Event):
                await self._outcome.wait()
            elif isinstance(self._outcome, Exception):
                raise self._outcome
            return self._answer()
        except BaseException:
            self.kill()
            raise

    def kill(self):
        if not self.exited.done():
            self.exited.set_result(-9)

    async def stop(self):
        self.kill()


class Rig:
    def __init__(self, folder):
        self.folder, self._cache = folder / "models", folder / "cache"
        self.script = defaultdict(deque)
        """By step and model, what its next children do: raise an error, wait for an event, or be `Refused`."""
        self.plan = {"settled": True}
        self.verdicts = deque()
        """How plans and races differ from serving on the reference."""
        self.devices = []
        self.children, self.retired, self.use, self.models, self.ready = [], [], {}, {}, False
        self._first_plan = None

    def add(self, name, version=1, broken=False):
        path = self.folder / f"{name}/{version}/model.onnx"
        return write(path, "junk") if broken else save_adder(path, version)

    def configure(self, mode="none", **options):
        options = ServeOptions(
            repositories=(str(self.folder),),
            cache_dir=self._cache,
            control_mode=ControlMode(mode),
            **{"poll_seconds": 0.01, "load_models": ("*",), **options},
        )
        server = SimpleNamespace(fork=self._fork, close=lambda: None, pid=None)
        forks = SimpleNamespace(planners=server, workers=server, close=lambda: None)
        self.context, self.catalog = Context(options, detect_machine(1), forks), Catalog(options)
        self.supervisor = Supervisor(self.context, self.catalog)
        self.context.front_ends.append(self)

    async def start(self, mode="none", **options):
        self.configure(mode, **options)
        return await self.supervisor.start()

    def begin(self, mode="none", **options):
        self.configure(mode, **options)
        return spawn(self.supervisor.start())

    def versions(self, name):
        return sorted(self.models[name].versions) if name in self.models else []

    async def open(self, name, **overrides):
        """As a front end does for a request."""
        while True:
            if not (info := self.models[name]).versions:
                raise info.refusal
            generation = info.versions[max(info.versions)]
            schedule = generation.source.settings.schedules["default"].with_changes(**overrides)
            try:
                return await self.supervisor.open_session(SessionKey(generation.id, schedule))
            except SessionGoneError:
                await asyncio.sleep(0)

    async def rows(self, *keys):
        return [tuple(row[key] for key in keys) for row in await self.supervisor.sessions()]

    async def shows(self, keys, *rows):
        return await self.rows(*keys.split()) == list(rows)

    async def index(self, name):
        return {row.version: (row.state, row.reason) for row in await self.supervisor.index() if row.name == name}

    def started(self, step):
        return [child for child in self.children if child.step == step]

    def running(self, step):
        return [child.model for child in self.started(step) if not child.exited.done()]

    def _fork(self, label, entry, sockets, *args, model=""):
        place = next((place for place, each in enumerate(args) if callable(each)), None)
        step = "worker" if place is None else STEPS[args[place].__name__]
        outcome = script.popleft() if (script := self.script[step, model]) else None
        if isinstance(outcome, Refused):
            raise outcome.error

        def answer():
            if step == "worker":
                return [set()]
            child.kill()
            return self._answer(step, args[place], args[place + 1 :])

        self.children.append(child := Child(step, model, outcome, answer))
        child.exited.add_done_callback(lambda _: [each.close() for each in sockets])
        return child

    def _answer(self, step, function, args):
        if step == "plan":
            if self._first_plan is None:
                adder = open_model(save_adder(self._cache / "adder.onnx", 1))
                self._first_plan = make_plan(adder, *args[1:4], False)
            return replace(self._first_plan, **self.plan)
        if step == "race":
            return replace(args[0], **{"settled": True, **(self.verdicts.popleft() if self.verdicts else {})})
        if step == "devices":
            return {backend: None if backend.type in self.devices else "absent" for backend in args[0]}
        return function(*args)

    async def publish(self, name, model):
        self.models[name] = model

    async def set_ready(self, ready):
        self.ready = ready

    async def retire(self, session):
        self.retired.append(session)

    async def activity(self):
        return self.use
