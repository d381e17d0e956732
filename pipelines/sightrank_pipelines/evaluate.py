"""`evaluate`: measures a model on a labelled log."""

from collections import defaultdict
from itertools import count

import numpy as np
import pyarrow as pa

from sightrank.errors import Invalid
from sightrank.evaluation import Metrics, Predictions, measure_groups, unsampled
from sightrank.features.types import distinct
from sightrank.features.vocabulary import token
from sightrank.progress import note
from sightrank.storage.workspace import Workspace
from sightrank.tables.labels import read_labels
from sightrank.tables.logs import open_log, sampling_rate
from sightrank_service.scoring.predictor import Predictor


def evaluate(
    workspace: Workspace, location: str, model_id: str | None, rate: float | None
) -> dict[str, Metrics]:
    if rate is not None and not 0 < rate <= 1:
        raise Invalid("--negative-sampling-rate must be above 0 and at most 1")
    predictor = Predictor(workspace, model_id)
    data = predictor.schema.data
    if rate is None and data.negative_sampling_rate < 1:
        note("Taking this log to hold every non-click; if it was sampled, pass --negative-sampling-rate.")
    log = open_log(
        predictor.schema, location, data.label, added=predictor.model.card.details.training.added_features
    )
    users, parts, clicks = defaultdict(count().__next__, {"": -1}), [], 0.0
    for batch, _, pctr, ad in predictor.score(log, labelled=True):
        labels = read_labels(data, batch)
        clicks += labels.click @ labels.impressions
        user_ids, places = distinct(batch[data.user_id] if data.user_id else pa.nulls(len(batch), "string"))
        user = np.array([users[token(user_id)] for user_id in user_ids])[places]
        click, weight = unsampled(labels.click, labels.weight, sampling_rate(log, batch, rate or 1.0))
        parts.append(Predictions(pctr, click, weight, user, ad, ad == 0))
    log.check_bad_rows(data.skip_bad_rows, "Nothing was measured.")
    if not parts:
        raise Invalid(f"{location} has no rows")
    rows = Predictions.joined(parts)
    # Weights have no unit, so the margins go by the number of clicks.
    return measure_groups(rows._replace(weight=rows.weight * (clicks / rows.clicks if clicks else 1)))
