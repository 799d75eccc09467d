import argparse
import sys
import tempfile
from pathlib import Path

import corepin  # noqa: F401  (switches the engines' telemetry off)
from tests.soak.run import soak

parser = argparse.ArgumentParser("python -m tests.soak")
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--frontends", type=int, default=1)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    report = soak(Path(folder), arguments.seconds, 5, arguments.seed, real_models=True, frontends=arguments.frontends)
print(", ".join(f"{count} {event}" for event, count in report.events.items()))
for number, reading in enumerate(report.readings, 1):
    print("round {}: supervisor {} MiB and {} descriptors; in all {} MiB and {}".format(number, *reading))
print(f"{len(report.problems)} wrong answers or failed requests", *report.problems[:20], sep="\n")
print("memory and descriptors are", "flat" if report.is_flat() else "GROWING")
sys.exit(bool(report.problems) or not report.is_flat())
