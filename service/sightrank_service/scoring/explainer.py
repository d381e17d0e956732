"""Explains scores. The engine scores the request as usual, and a thread then takes each score apart."""

from collections.abc import Sequence
from functools import partial

import msgspec
import numpy as np

from sightrank.api import ExplainedResult, Explanation, ExplanationLine, ScoreRequest
from sightrank.arrays import sigmoid
from sightrank.errors import TooLarge, Unavailable
from sightrank.limits import MAX_EXPLAINED_ADS
from sightrank.storage.ads import Ad
from sightrank.storage.database import abandoned
from sightrank.storage.workspace import Workspace
from sightrank_service.runtime.change_feed import ChangeFeed
from sightrank_service.runtime.thread_pool import ThreadPool
from sightrank_service.scoring.attribution import Attribution, Part
from sightrank_service.scoring.engine import Engine, Preview

_MAX_WAITING = 16
_EXPLAIN_SECONDS = 25
_TINY = 1e-15


class Explainer:
    """Works on one request at a time, and pauses between ads while scoring requests arrive."""

    def __init__(self, workspace: Workspace, feed: ChangeFeed, engine: Engine) -> None:
        self._ads, self._engine = workspace.ads, engine
        self._thread = ThreadPool("explanation", 1, _MAX_WAITING, feed.database_answers)

    async def explain(self, request: ScoreRequest) -> Explanation:
        if min(count := len(request.candidates), request.top_k or count) > MAX_EXPLAINED_ADS:
            message = f"at most {MAX_EXPLAINED_ADS} ads can be explained; send fewer, or set top_k"
            raise TooLarge(message, "candidates")
        preview = await self._engine.preview(request)
        results = await self._thread.run(partial(self._explained, preview), _EXPLAIN_SECONDS)
        ranking = preview.ranking
        left_out = ranking.unknown_ads, ranking.deleted_ads, ranking.paused_ads
        return Explanation(preview.scorer.model.id, *left_out, results, preview.profile)

    def _explained(self, preview: Preview) -> list[ExplainedResult]:
        query, ranking = preview.query, preview.ranking
        ads = self._as_scored({*ranking.ad_ids} - {*ranking.unknown_ads}, preview.catalogue_version)
        attribution, results = Attribution(preview.scorer, query), []
        model_rates = np.frombuffer(ranking.model_pctr)
        for result, index, model_pctr in zip(ranking.results, ranking.order, model_rates, strict=True):
            self._engine.pacer.pause()
            if abandoned.get()():
                raise Unavailable("the explanation took too long")
            ad, features = ads.get(result.ad_id, Ad("")), query.request.candidates[index].features or {}
            effects = attribution.effects(index, ad, features, _logit(model_pctr)).tolist()
            scores = float(model_pctr), result.pctr, result.pctr_at[0] if result.pctr_at else result.pctr
            lines = _lines(attribution.parts, effects, *scores)
            results.append(ExplainedResult(**msgspec.structs.asdict(result), lines=lines))
        return results

    def _as_scored(self, ad_ids: set[str], version: int) -> dict[str, Ad]:
        """The ads as the scorer had them, since one may have changed in the meantime."""
        return {
            ad_id: Ad(ad_id, msgspec.json.decode(each.features), each.image_sha256)
            for ad_id, versions in self._ads.versions(ad_ids, version, version).items()
            # A scorer that is midway through a large change has some ads from just after its version.
            for each in versions[:1]
        }


def _lines(
    parts: Sequence[Part], effects: list[float], model_pctr: float, pctr: float, at_position: float
) -> list[ExplanationLine]:
    """The base, the features with the largest effect first, the live correction and the position."""
    logit = _logit(model_pctr) - sum(effects)
    lines = [ExplanationLine("base", "base", logit, float(sigmoid(np.array(logit))))]
    for part, effect in sorted(zip(parts, effects, strict=True), key=lambda pair: -abs(pair[1])):
        logit += effect
        lines.append(ExplanationLine(part.name, part.side, effect, float(sigmoid(np.array(logit)))))
    return [
        *lines,
        ExplanationLine("live correction", "correction", _logit(pctr) - _logit(model_pctr), pctr),
        ExplanationLine("position", "position", _logit(at_position) - _logit(pctr), at_position),
    ]


def _logit(pctr: float) -> float:
    """A pCTR that has rounded to 1 still gets a finite logit."""
    return float(np.log(pctr) - np.log(max(1 - pctr, _TINY)))
