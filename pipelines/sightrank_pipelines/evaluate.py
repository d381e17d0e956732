"""`evaluate`: measures a model on a labelled log, also against a baseline and for each value of a column."""

from collections import defaultdict
from itertools import count
from typing import cast

import numpy as np
import pyarrow as pa

from sightrank.errors import Invalid
from sightrank.evaluation import Predictions, measure_groups, unsampled
from sightrank.features.types import distinct
from sightrank.features.vocabulary import token
from sightrank.progress import note
from sightrank.storage.workspace import Workspace
from sightrank.tables.labels import read_labels
from sightrank.tables.logs import sampling_rate
from sightrank.verdicts import Evaluation, Sample
from sightrank_pipelines.baseline_column import BaselineColumn
from sightrank_pipelines.by_column import ByColumn
from sightrank_service.scoring.predictor import Predictor


def evaluate(
    workspace: Workspace,
    location: str,
    model_id: str | None,
    rate: float | None,
    baseline: str | None = None,
    by: str | None = None,
) -> Evaluation:
    if rate is not None and not 0 < rate <= 1:
        raise Invalid("--negative-sampling-rate must be above 0 and at most 1")
    predictor = Predictor(workspace, model_id)
    data = predictor.schema.data
    if rate is None and data.negative_sampling_rate < 1:
        note("Taking this log to hold every non-click; if it was sampled, pass --negative-sampling-rate.")
    log = predictor.open(location, data.label, baseline)
    rival = BaselineColumn(predictor.model.card, log, baseline) if baseline is not None else None
    values = ByColumn(predictor, log, by) if by is not None else None
    columns = [each for each in (rival, values) if each]
    also = {name: kind for each in columns for name, kind in each.kinds.items()}
    users, parts, counts = defaultdict(count().__next__, {"": -1}), [], []
    for batch, _, pctr, ad in predictor.score(log, True, also, values.raw if values else ()):
        labels = read_labels(data, batch)
        user_ids, places = distinct(batch[data.user_id] if data.user_id else pa.nulls(len(batch), "string"))
        user = np.array([users[token(user_id)] for user_id in user_ids])[places]
        click, weight = unsampled(labels.click, labels.weight, sampling_rate(log, batch, rate or 1.0))
        parts.append(Predictions(pctr, click, weight, user, ad, ad == 0))
        clicks = labels.click * labels.impressions
        counts.append((clicks, labels.impressions - clicks, labels.weight / labels.impressions))
        for column in columns:
            column.add(batch)
    log.check_bad_rows(data.skip_bad_rows, "Nothing was measured.")
    if not parts:
        raise Invalid(f"{location} has no rows")
    rows, (clicks, others, click_weight) = Predictions.joined(parts), np.hstack(counts)
    # Weights have no unit, so the margins go by the number of clicks.
    scale = clicks.sum() / rows.clicks if rows.clicks else 1
    sample = Sample(rows._replace(weight=rows.weight * scale), clicks, others, click_weight * scale)
    found = cast(Evaluation, measure_groups(sample.rows))
    if rival:
        found["baseline"] = rival.compare(sample)
    if values:
        found["by"] = values.break_down(sample)
    return found
