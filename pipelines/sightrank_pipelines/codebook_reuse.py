"""Decides which encoders a training keeps: the text model in use, and a codebook that still fits."""

import heapq
from collections.abc import Collection
from typing import Any

from sightrank.progress import note
from sightrank.registry.model_card import model_card, model_cards
from sightrank.spec import Spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.demo_data import is_demo
from sightrank_training.codebook.plan import MAX_PICTURES

_SKETCH_SIZE, _SKETCH_DIGITS = 128, 12
_LEAST_COVERED = 0.25


def with_live_text_model(workspace: Workspace, spec: Spec) -> Spec:
    """Unless the spec names one, the live model's stays, so that a new default changes no visual ID."""
    live = workspace.deployments.current().live
    if live is None or "text_model" in spec.codebook.model_fields_set:
        return spec
    card = model_card(workspace, live)
    if not card.encoders.bundles or is_demo(workspace, card.schema):
        return spec
    codebook = spec.codebook.model_copy(update={"text_model": card.details.spec["codebook"]["text_model"]})
    return spec.model_copy(update={"codebook": codebook})


def sketch_of(hashes: Collection[str]) -> dict[str, Any]:
    """What a codebook's manifest keeps of the pictures that it was trained on: a count, and a sample."""
    return {
        "count": len(hashes),
        "sample": [each[:_SKETCH_DIGITS] for each in heapq.nsmallest(_SKETCH_SIZE, hashes)],
    }


def reusable(
    workspace: Workspace, ids: list[str], pictures: Collection[str], kept: str | None, for_demo: bool
) -> str | None:
    """The newest of these codebooks, unless it is outgrown. A warm start keeps its parent's even then."""
    demos = {card.encoders.codebook for card in model_cards(workspace) if is_demo(workspace, card.schema)}
    if not (newest := next((each for each in ids if for_demo or each not in demos), None)):
        return None
    if (covered := _covered(workspace, newest, pictures)) >= _LEAST_COVERED:
        return newest
    remedy = "`sightrank codebook train` makes a new one" if newest == kept else "training a new one"
    note(f"{newest} is outgrown: it was trained on {covered:.0%} of the pictures; {remedy}")
    return newest if newest == kept else None


def _covered(workspace: Workspace, codebook: str, pictures: Collection[str]) -> float:
    """A codebook that 0.1.0 trained has no sketch, so the pictures that it has encoded stand in."""
    if not (sketch := workspace.bundles.listings(ids=[codebook])[0].details.get("pictures")):
        sample = heapq.nsmallest(_SKETCH_SIZE, pictures)
        return len(workspace.encodings.find(codebook, sample)) / len(sample)
    still_there = {each[:_SKETCH_DIGITS] for each in pictures}.intersection(sketch["sample"])
    return float(
        sketch["count"] * len(still_there) / len(sketch["sample"]) / min(len(pictures), MAX_PICTURES)
    )
