"""A check of explanations that holds for any model."""

import asyncio
import math
from unittest.mock import patch

import pytest

from sightrank_service.scoring.attribution import Attribution


def logit(pctr):
    return math.log(pctr / (1 - pctr))


def explain(service, request):
    service.feed.alive_at = math.inf  # nothing follows the database here, which would soon look hung
    return asyncio.run(service.explainer.explain(request))


def assert_explains(service, request):
    """The lines add up to the served score, which the inputs that they come from give too."""
    whole, logits = [], Attribution._logits

    def noting_the_whole(*arguments):
        whole.append((found := logits(*arguments))[-1])
        return found

    with patch.object(Attribution, "_logits", noting_the_whole):
        explanation = explain(service, request)
    scored = asyncio.run(service.engine.score(request))
    assert [each.ad_id for each in explanation.results] == [each.ad_id for each in scored.results] != []
    for explained, result, model_logit in zip(explanation.results, scored.results, whole, strict=True):
        effects = [line.effect for line in explained.lines]
        served = result.pctr_at[0] if request.positions else result.pctr
        assert sum(effects) == pytest.approx(logit(served), abs=1e-9)
        assert sum(effects[:-2]) == pytest.approx(model_logit, abs=1e-4)
        assert explained.lines[-1].pctr == served
    bases = [each.lines[0].effect for each in explanation.results]
    assert bases == pytest.approx(bases[:1] * len(bases), abs=1e-5)
    return {each.ad_id: {line.name: line.effect for line in each.lines} for each in explanation.results}
