"""`evaluate`: measures a model on a labelled log."""

from collections import defaultdict
from itertools import count

import numpy as np
import pyarrow as pa

from sightrank.errors import Invalid
from sightrank.evaluation import Metrics, Predictions, measure_groups, sampling_weights
from sightrank.features.types import distinct
from sightrank.features.vocabulary import token
from sightrank.progress import note
from sightrank.storage.workspace import Workspace
from sightrank.tables.logs import open_log, sampling_rate
from sightrank_pipelines.predict import Predictor


def evaluate(
    workspace: Workspace, location: str, model_id: str | None, rate: float | None
) -> dict[str, Metrics]:
    if rate is not None and not 0 < rate <= 1:
        raise Invalid("--negative-sampling-rate must be above 0 and at most 1")
    predictor = Predictor(workspace, model_id)
    data = predictor.schema.data
    if rate is None and data.negative_sampling_rate < 1:
        note("Taking this log to hold every non-click; if it was sampled, pass --negative-sampling-rate.")
    log = open_log(predictor.schema, location, data.label)
    trained_ads = predictor.model.feature_map.vocabularies[data.ad_id].rows
    users, parts = defaultdict(count().__next__, {"": -1}), []
    for batch, pctr in predictor.score(log, {data.label: "label"}):
        click = batch[data.label].to_numpy(zero_copy_only=False)
        ad_ids, places = distinct(batch[data.ad_id])
        ad = np.array([trained_ads.get(token(ad_id), 0) for ad_id in ad_ids])[places]
        user_ids, places = distinct(batch[data.user_id] if data.user_id else pa.nulls(len(batch), "string"))
        user = np.array([users[token(user_id)] for user_id in user_ids])[places]
        weight = sampling_weights(click, sampling_rate(log, batch, rate or 1.0))
        parts.append(Predictions(pctr, click, weight, user, ad, ad == 0))
    log.check_bad_rows(data.skip_bad_rows, "Nothing was measured.")
    if not parts:
        raise Invalid(f"{location} has no rows")
    return measure_groups(Predictions.joined(parts))
