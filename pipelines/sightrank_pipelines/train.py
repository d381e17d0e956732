"""`train`: from a spec to a live model. It trains, exports, reports, publishes and promotes."""

import time
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from sightrank.errors import Conflict, Invalid
from sightrank.evaluation import Metrics, measure_groups
from sightrank.features.ads import adopt_creatives
from sightrank.progress import note
from sightrank.registry.backfill import backfill
from sightrank.registry.model_card import (
    AD_CLICKS,
    FILE_ADS,
    REPORT,
    Details,
    ModelCard,
    Provenance,
    model_card,
    model_cards,
)
from sightrank.registry.promotion import promote, write_file_ads
from sightrank.spec import Spec
from sightrank.storage.bundles import Bundle, Stamp
from sightrank.storage.workspace import Workspace
from sightrank_export.ctr import export_model
from sightrank_pipelines.demo_data import is_demo
from sightrank_pipelines.patience import patiently
from sightrank_pipelines.training_data import TrainingData, load_training_data
from sightrank_training.ctr.ad_priors import ad_clicks, new_ad_strength
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.checkpoint import load_learner, save_learner, stored_spec
from sightrank_training.ctr.click_history import ClickHistory
from sightrank_training.ctr.data.late_clicks import without_late_clicks
from sightrank_training.ctr.data.selection import Selection
from sightrank_training.ctr.data.stray_times import without_stray_times
from sightrank_training.ctr.gate import Gate, daily_impressions, last_real_time
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.trainer import Trainer, Trial
from sightrank_training.distributed import from_first, process_group, rank
from sightrank_training.report.page import write_report


class TrainingResult(NamedTuple):
    model: str
    promoted: bool
    codebook: str | None
    metrics: dict[str, Metrics]
    report: str
    refusals: list[str]
    late_rows: int


def train(workspace: Workspace, spec: Spec, warm_start: bool, promote: bool) -> TrainingResult | None:
    """Under torchrun every process calls this, and only the first gets a result."""
    live = _live_to_continue(workspace, spec) if warm_start else None
    with process_group(), load_training_data(workspace, spec, live) as data:
        spec = data.dataset.spec
        if live is None and not 0 < data.rows.summary.clicks < data.rows.summary.shown:
            raise Invalid(f"{spec.data.log}: the column {spec.data.label!r} needs both clicks and non-clicks")
        trainer, rows, gate, late_rows = data.trainer(spec, live), data.rows, None, 0
        if live:
            late_rows = _late_rows(data, live)
            trainer, gate = _continuing(data, trainer, live)
            rows = gate.training
        else:
            rows = without_late_clicks(without_stray_times(rows))
        trial = trainer.trial(rows)
        learner, batcher = trainer.final(trial, rows)
        if rank() != 0:
            return None
        has_time = spec.data.time is not None
        until = (gate.until if gate else last_real_time(rows.summary)) if has_time else None
        provenance = Provenance(
            rows=rows.summary.rows,
            daily_rows=daily_impressions((gate.fresh if gate else rows).summary, has_time),
            since=gate.since if gate else None,
            until=until,
            log_rows=None if until is None else data.rows_until(until),
            set_aside=gate.set_aside if gate else 0,
            parent=live.id if live else None,
            added_features=live.added_by(spec) if live else [],
            refusals=gate.refusals(learner, batcher) if gate else [],
            broken_span=gate.broken_span if gate else None,
        )
        bundle = patiently(lambda: _publish(data, trainer, trial, learner, rows, provenance))
    promoted = promote and not provenance.refusals
    if promoted:
        patiently(lambda: _promote(workspace, bundle.id, live))
    report = str(patiently(lambda: bundle.path(REPORT)))
    return TrainingResult(
        bundle.id,
        promoted,
        trainer.encoders.codebook,
        bundle.details["metrics"],
        report,
        provenance.refusals,
        late_rows,
    )


def _live_to_continue(workspace: Workspace, spec: Spec) -> ModelCard:
    live = model_card(workspace)
    if is_demo(workspace, live.schema) and not is_demo(workspace, spec):
        raise Invalid(f"{live.id} is the demo's model; train your own without --warm-start")
    ids, their_ids = ((data.ad_id, data.user_id) for data in (spec.data, live.schema.data))
    if ids != their_ids or stored_spec(live).model != spec.model:
        raise Invalid(
            f"--warm-start needs the ID columns and [model] of {live.id}; train without it to change them"
        )
    for name, theirs in live.schema.inputs.items():
        if (ours := spec.inputs.get(name)) and (ours.side, ours.type) != (theirs.side, theirs.type):
            raise Invalid(f"--warm-start cannot change the side or type of {name}; give it a new name")
    return live


def _late_rows(data: TrainingData, live: ModelCard) -> int:
    """Counts the rows that the live model has not seen, but which are too old for a warm start to take."""
    before = live.details.training
    if before.until is None or not data.dataset.spec.data.time or not (old := data.rows_until(before.until)):
        return 0
    moment = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(before.until))
    if before.log_rows is None or old < before.log_rows:
        # This is another log than the live model's, so there is no telling which of its rows it saw.
        note(f"Passed over {old:,} rows dated up to {moment}, which is as far as {live.id} was trained")
        return 0
    if late := old - before.log_rows:
        note(f"Passed over {late:,} late rows, dated up to {moment}; only a first training takes them")
    return late


def _continuing(data: TrainingData, trainer: Trainer, live: ModelCard) -> tuple[Trainer, Gate]:
    workspace, dataset = data.workspace, data.dataset
    if (live.encoders.codebook is None) != (trainer.encoders.codebook is None):
        raise Invalid("--warm-start cannot add or remove pictures; train without it")
    components = live.encoders.sentence_components
    trainer = replace(
        trainer, encoders=msgspec.structs.replace(trainer.encoders, sentence_components=components)
    )
    parent, ads = load_learner(workspace, live), trainer.ads
    if dataset.spec.data.time and live.details.training.until is None:
        parent.layout.last_seen[:] = live.created  # it had only row numbers, by which all would seem stale
    adopt_creatives(parent.layout.vocabularies[live.schema.data.ad_id], dataset.ads)
    if live.schema.tensors() != dataset.spec.tensors():
        dataset = data.as_read_by(live.schema)
    if live.encoders != trainer.encoders or dataset is not data.dataset:
        from_first(lambda: backfill(workspace, live.schema, live.encoders, dataset.ads))
        ads = dataset.encoded_ads(live.encoders, workspace.encodings)
    priors = live.ad_priors(workspace.bundles.open(live.id))
    refused = [card for card in model_cards(workspace) if card.details.training.parent == live.id]
    gate = Gate(live, parent, Batcher(parent, dataset, ads), data.rows, refused, dataset, priors)
    erasures = workspace.users.erasures()

    def forget(user_id: str) -> bool:
        return bool(erasures.times) and erasures.until(user_id) > live.trained_until

    rate = gate.live_rate()
    parent.click_history = parent.click_history or ClickHistory.assumed(live.details.training, rate)
    return replace(trainer, parent=parent, forget=forget, parent_rate=rate), gate


def _publish(
    data: TrainingData, trainer: Trainer, trial: Trial, learner: Learner, rows: Selection, origin: Provenance
) -> Bundle:
    workspace, ad_id, inherited = data.workspace, trainer.spec.data.ad_id, None
    if origin.parent and trainer.parent:
        priors = model_card(workspace, origin.parent).ad_priors(workspace.bundles.open(origin.parent))
        inherited = trainer.parent.layout.vocabularies[ad_id], priors
    with workspace.scratch() as folder:
        np.save(folder / AD_CLICKS, ad_clicks(rows, learner.layout.vocabularies[ad_id], inherited))
        details = Details(
            spec=trainer.spec.model_dump(exclude_none=True),
            signatures=export_model(learner, rows, trainer.ads, folder),
            encoders=trainer.encoders,
            unknown_rows={name: each.unknown for name, each in learner.layout.vocabularies.items()},
            ad_columns=data.ad_columns,
            parts=learner.model.parts,
            calibration=learner.calibration._asdict(),
            position_effects=learner.position_effects(),
            # A warm start holds no ads out, so it has little to go by.
            new_ad_strength=inherited[1].new_ad_strength if inherited else new_ad_strength(trial.validation),
            metrics=measure_groups(trial.validation),
            training=origin,
        )
        save_learner(learner, folder)
        write_file_ads(folder / FILE_ADS, data.file_ads)
        write_report(folder / REPORT, workspace, stamp := Stamp.new("model"), details, trial)
        return workspace.bundles.publish("model", folder, msgspec.to_builtins(details), stamp=stamp)


def _promote(workspace: Workspace, model_id: str, parent: ModelCard | None) -> None:
    if parent and workspace.deployments.current().live not in (parent.id, model_id):
        raise Conflict(f"{model_id} continues {parent.id}, which is no longer live, so it was not promoted")
    promote(workspace, model_id)
