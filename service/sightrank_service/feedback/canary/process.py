"""Makes a server's canary reports in a process of their own.

A report reads every joined row of the test, with libraries that a server otherwise never loads. In the
server's process it would take scoring's memory and its interpreter lock.
"""

import asyncio
import os
import subprocess
import sys

import msgspec

from sightrank.canary import CanaryReport
from sightrank.errors import Conflict, SightrankError, Unavailable
from sightrank.settings import load_settings
from sightrank.storage.workspace import Workspace

_REPORT_SECONDS = 300
_NICENESS = 10


class _Answer(msgspec.Struct):
    """What the process prints: a report, or else why there is none."""

    report: CanaryReport | None = None
    error: str = ""
    status: int = 200


class CanaryReports:
    def __init__(self) -> None:
        self._under_way: asyncio.Task[CanaryReport] | None = None

    async def report(self) -> CanaryReport:
        """Those who ask while a report is being made share it."""
        if self._under_way is None or self._under_way.done():
            self._under_way = asyncio.create_task(_from_a_process())
        return await asyncio.shield(self._under_way)


async def _from_a_process() -> CanaryReport:
    command = [sys.executable, "-P", "-m", __name__]
    process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    try:
        printed, _ = await asyncio.wait_for(process.communicate(), _REPORT_SECONDS)
    except TimeoutError:
        raise Unavailable(f"no report within {_REPORT_SECONDS} s; run `sightrank models report`") from None
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise SightrankError("the report failed; the service's log has the details")
    if (answer := msgspec.json.decode(printed, type=_Answer)).report is None:
        raise (Conflict if answer.status == Conflict.status else Unavailable)(answer.error)
    return answer.report


def main() -> None:
    from sightrank_service.feedback.canary.report import canary_report

    os.nice(_NICENESS)
    try:
        answer = _Answer(canary_report(Workspace(load_settings())))
    except SightrankError as error:
        answer = _Answer(error=str(error), status=error.status)
    sys.stdout.buffer.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
