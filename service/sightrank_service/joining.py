"""The joiner's process, which `serve` starts beside its workers so that it takes none of their GIL."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import lru_cache, partial
from threading import Thread

import pyarrow as pa
import structlog

from sightrank.arrays import Array
from sightrank.errors import SightrankError
from sightrank.settings import load_settings
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.correction.replay import Replayer, follow_deployment
from sightrank_service.feedback.correction.second_opinions import SecondOpinions
from sightrank_service.feedback.correction.weigher import Weigher
from sightrank_service.feedback.impression_retention import enforce_limits
from sightrank_service.feedback.impression_rows import write_files
from sightrank_service.feedback.joiner import Joiner
from sightrank_service.runtime.logs import configure_logging
from sightrank_service.runtime.pacing import Throttle
from sightrank_service.scoring.predictor import Predictor

_PREDICTOR_SECONDS = 600
"""A predictor keeps the ads in users' histories as it first saw them, so it is replaced this often."""
_RETRY_SECONDS = 1
_GC_OBJECTS = 200_000
"""A batch makes about this many objects, and no cycles, so collecting sooner would be wasted."""

log = structlog.get_logger()


def second_opinions(workspace: Workspace) -> SecondOpinions:
    @lru_cache(maxsize=2)
    def predictor(model_id: str, _period: float) -> Predictor:
        return Predictor(workspace, model_id)

    def predict(model_id: str, rows: pa.RecordBatch) -> Array:
        return predictor(model_id, time.monotonic() // _PREDICTOR_SECONDS).rescore(rows)

    return SecondOpinions(predict)


class _Chore:
    """Work that is done every so often, and again at once if it returns True."""

    def __init__(self, name: str, work: Callable[[], object], every_seconds: float) -> None:
        self._name, self._work, self._every_seconds = name, work, every_seconds
        self.due, self._is_failing = 0.0, False

    def run_if_due(self) -> None:
        if (started := time.monotonic()) < self.due:
            return
        try:
            self.due = started if self._work() is True else started + self._every_seconds
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                trace = None if isinstance(error, SightrankError) else error
                log.error(f"the joiner cannot {self._name}", reason=str(error), exc_info=trace)
            self.due, self._is_failing = time.monotonic() + max(self._every_seconds, _RETRY_SECONDS), True


def _keep_doing(*chores: _Chore) -> None:
    while True:
        for chore in chores:
            chore.run_if_due()
        time.sleep(max(min(chore.due for chore in chores) - time.monotonic(), 0))


def _tidy(workspace: Workspace, joiner: Joiner) -> None:
    enforce_limits(workspace)
    joiner.tidy()
    workspace.users.adopt_released()


def main() -> None:
    """Runs until its standard input closes, which happens however `serve` ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which may still take events
    settings = load_settings()
    configure_logging(settings.log_level)
    workspace = Workspace(settings)
    joiner = Joiner(workspace, second_opinions(workspace))
    weighing = Throttle(share=0.1, longest_rest_seconds=1)
    prompt = (
        _Chore("follow the deployment", partial(follow_deployment, workspace), 0.5),
        _Chore("join events", joiner.join_next, 0.2),
        _Chore("weigh the evidence", partial(weighing.run, Weigher(workspace).update), 0.2),
    )
    tidying = (
        _Chore("close requests", joiner.close_requests, 2),
        _Chore("write joined rows", partial(write_files, workspace), 2),
    )
    # These can take long, and must not hold up the events.
    slow = (
        _Chore("replay for a new model", Replayer(workspace, second_opinions(workspace)).update, 0.5),
        _Chore("apply the limits", partial(_tidy, workspace, joiner), 10),
    )
    sys.setswitchinterval(0.0005)  # a thread that a store has answered must not wait long for the GIL
    gc.freeze()
    gc.set_threshold(_GC_OBJECTS)
    for chores in (prompt, tidying, slow):
        Thread(target=_keep_doing, args=chores, daemon=True).start()
    sys.stdin.buffer.read()
    os._exit(0)


if __name__ == "__main__":
    main()
