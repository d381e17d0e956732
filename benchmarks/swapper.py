"""Swaps two models back and forth, in a process of its own so that it does not delay the load's timing."""

import sys
import time
from pathlib import Path
from statistics import median

import httpx

from benchmarks.harness import memory
from benchmarks.workload import Deployment
from tests.support.processes import eventually

folder, url, pid, swaps = sys.argv[1:]
workspace, seconds, sizes = Deployment.of(Path(folder)).workspace(), [], []
with httpx.Client(trust_env=False) as http:
    for _ in range(int(swaps)):
        # Both models have the same ads, so only the switch itself is needed.
        model = workspace.deployments.current().previous
        workspace.deployments.stage(model)
        workspace.deployments.switch(model, share=1.0)
        started = time.perf_counter()
        eventually(lambda: time.sleep(0.2) or http.get(f"{url}/readyz").json()["model"] == model, 60)  # noqa: B023
        seconds.append(time.perf_counter() - started)
        sizes.append(memory(pid)["VmRSS"] / 1e6)
print(
    f"{median(seconds):.1f} s to load and switch; "
    f"{median(sizes[:5]):.0f} MB at first, {median(sizes[-5:]):.0f} MB at last"
)
