"""Gives a newly deployed model its evidence, from the joined rows that it has not trained on."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sightrank.clock import DAY
from sightrank.parallel import in_runs
from sightrank.storage.evidence import CorrectedModel, UserClicks
from sightrank.storage.workspace import Workspace
from sightrank.tables import sql
from sightrank_service.feedback.correction.cohorts import HALF_LIFE_SECONDS, Cohort
from sightrank_service.feedback.correction.second_opinions import SecondOpinions
from sightrank_service.feedback.correction.tally import Tally
from sightrank_service.feedback.correction.user_cap import capped, pairs_of
from sightrank_service.feedback.events import CLOCK_SLACK_SECONDS, Reported
from sightrank_service.feedback.gains import gains_of
from sightrank_service.feedback.impression_rows import REPORTED, SERVED, fetched, merged, write_files
from sightrank_service.feedback.open_requests import Change, OpenRequest, Slot
from sightrank_service.feedback.served import Served
from sightrank_service.feedback.trained_models import TrainedModels

_MAX_IMPRESSIONS = 2_000_000
_MAX_AGE_SECONDS = 7 * HALF_LIFE_SECONDS
_ROWS_AT_A_TIME = 10_000


def follow_deployment(workspace: Workspace) -> None:
    """Starts keeping evidence for the live model and any canary, and stops for the others."""
    deployed, evidence = workspace.deployments.current(), workspace.evidence
    wanted = {model for model in (deployed.live, deployed.canary) if model}
    with workspace.database.connect() as connection:
        if evidence.models(connection).keys() == wanted:
            return
    retired = [entry.id for entry in evidence.entries() if entry.model not in deployed.models]
    with workspace.joins.locked() as (connection, batch):
        models = evidence.models(connection)
        evidence.set_models(connection, [models.get(model, CorrectedModel(model, batch)) for model in wanted])
        evidence.remove(connection, retired)


class Replayer:
    def __init__(self, workspace: Workspace, opinions: SecondOpinions) -> None:
        self._workspace, self._evidence, self._opinions = workspace, workspace.evidence, opinions

    def update(self) -> None:
        with self._workspace.database.connect() as connection:
            models = self._evidence.models(connection)
        for model in models.values():
            if not model.replayed and self._evidence.claim_replay(model.model):
                self._replay(model)

    def _replay(self, model: CorrectedModel) -> None:
        """Replaces whatever the model had from an earlier time as live, as far back as the rows go."""
        workspace, trained = self._workspace, TrainedModels(self._workspace)
        write_files(workspace, however_few=True)
        since = max(trained.get(model.model).until, time.time() - _MAX_AGE_SECONDS)
        files = [
            f for f in workspace.impressions.files() if f.written > since - CLOCK_SLACK_SECONDS and f.size
        ]
        files.sort(key=lambda file: -file.written)
        newest = next(in_runs(files, lambda file: file.impressions, _MAX_IMPRESSIONS), [])
        with fetched(workspace, newest) as paths:
            cohorts = [*self._cohorts(model, trained, list(paths.values()), since)] if paths else []
        start = min((cohort.first for cohort in cohorts), default=time.time())
        with workspace.joins.locked() as (connection, _):
            models = self._evidence.models(connection)
            # Another joiner may have been quicker, or the deployment may have changed again.
            if (now := models.get(model.model)) and not now.replayed and now.after_batch == model.after_batch:
                self._evidence.set_models(
                    connection, (models | {model.model: model._replace(replayed=True)}).values()
                )
                its = [entry for entry in self._evidence.entries() if entry.model == model.model]
                outdated = [
                    entry.id for entry in its if entry.batch <= model.after_batch and entry.last >= start
                ]
                self._evidence.remove(connection, outdated)
                Tally(workspace, trained).add(connection, model.model, model.after_batch + 1, cohorts)

    def _cohorts(
        self, model: CorrectedModel, trained: TrainedModels, paths: list[Path], since: float
    ) -> Iterator[Cohort]:
        tally, window = Tally(self._workspace, trained), self._workspace.settings.click_window_seconds
        users, day = dict[int, UserClicks](), 0.0
        rows = (
            f"({merged(paths, f'batch <= {model.after_batch}')}) WHERE model IS NOT NULL AND time > {since!r}"
        )
        with sql.connect() as connection:
            connection.execute(
                f"SELECT request_id, ad_id, {', '.join(REPORTED + SERVED)} FROM {rows} ORDER BY time"
            )
            while some := connection.fetchmany(_ROWS_AT_A_TIME):
                self._evidence.claim_replay(model.model, renewing=True)
                changes = self._changes(model.model, some)
                if (today := changes[0].request.scored // DAY) != day:
                    users, day = {}, today
                pairs = pairs_of(changes, self._workspace.users.salt)
                gains, changed = capped(changes, gains_of(changes, trained, window), pairs, users)
                users |= changed
                yield from tally.cohorts(model.model, changes, gains)

    def _changes(self, model: str, rows: list[tuple[Any, ...]]) -> list[Change]:
        """The rows, as if all their events had just come in one batch."""
        served = {row[:2]: Served(*row[-len(SERVED) :]) for row in rows}
        others, changes = self._opinions.of(served, [model]), []
        for row in rows:
            request, slot = OpenRequest({}), Slot(Reported(*row[2 : -len(SERVED)]))
            rated = request.rate(slot, served[row[:2]], others.get(row[:2]))
            changes.append(Change(request, row[1], rated, None, slot.reported))
        return changes
