"""A check of explanations that holds for any model."""

import asyncio
import math

import pytest


def logit(pctr):
    return math.log(pctr / (1 - pctr))


def assert_explains(service, request):
    """The lines add up to what scoring gives, from the score of an ad of which nothing is known."""
    explanation = asyncio.run(service.explainer.explain(request))
    scored = asyncio.run(service.engine.score(request))
    assert [each.ad_id for each in explanation.results] == [each.ad_id for each in scored.results] != []
    for explained, result in zip(explanation.results, scored.results, strict=True):
        served = result.pctr_at[0] if request.positions else result.pctr
        assert sum(line.effect for line in explained.lines) == pytest.approx(logit(served), abs=1e-9)
        assert explained.lines[-1].pctr == served
    bases = [each.lines[0].effect for each in explanation.results]
    assert bases == pytest.approx(bases[:1] * len(bases), abs=1e-5)
    return explanation
