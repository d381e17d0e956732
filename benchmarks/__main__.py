"""Runs the benchmarks: all of them, or those named. They need Linux, two idle cores, wrk and Redis."""

import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from benchmarks.workload import Workloads

NAMES = [
    "scoring",
    "load",
    "scale",
    "upload",
    "catalogue",
    "training",
    "commands",
    "joining",
    "month",
    "accuracy",
    "clicks",
    "closed_loop",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
parser.add_argument(
    "--keep", type=Path, metavar="DIR", help="keep the generated data and models here, and reuse them"
)
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"no such benchmark: {sorted(unknown)}")

# Never a real deployment's stores.
for name in [name for name in os.environ if name.startswith("SIGHTRANK_") and "TEST_DATA" not in name]:
    del os.environ[name]

cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
print(f"{cpu.partition(': ')[2]}, {os.cpu_count()} cores, Python {platform.python_version()}")
with tempfile.TemporaryDirectory(prefix="sightrank-bench-") as scratch:
    workloads = Workloads(arguments.keep or Path(scratch))
    for name in arguments.names or NAMES:
        print(f"\n{name}")
        for title, figure in importlib.import_module(f"benchmarks.{name}").measure(workloads):
            print(f"  {title:<62} {figure}", flush=True)
