"""Seconds from the command to a ready server, or to an open `Session` in a new interpreter. The first start probes
the model, and in the library also races the backends; later ones find the plan in the cache."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory

from bench.alone import ready
from bench.models import Model
from bench.run import Options
from bench.tables import number

TITLE = "Cold start"
OPEN = "import sys, corepin; corepin.Session(sys.argv[1], cache_dir=sys.argv[2])"


def run(model_named: Callable[[str], Model], options: Options) -> Iterator[list[str]]:
    yield ["Model", "Daemon, first", "Daemon, later", "Library, first", "Library, later"]
    for model in map(model_named, ("minilm", "resnet18", "resnet50")):
        seconds = []
        with TemporaryDirectory() as daemon_cache, TemporaryDirectory() as library_cache:
            for _ in range(2):
                with ready([model.path, "--cache-dir", daemon_cache]) as server:
                    seconds.append(time.perf_counter() - server.started)
            for _ in range(2):
                start = time.perf_counter()
                subprocess.run([sys.executable, "-c", OPEN, model.path, library_cache], check=True)
                seconds.append(time.perf_counter() - start)
        yield [model.name, *map(number, seconds)]
