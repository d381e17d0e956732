"""Every stored model, with its state and how it has done offline and online."""

from sightrank.api import LiveResults, ModelState, StoredModel
from sightrank.registry.model_card import model_cards
from sightrank.storage.outcomes import Outcome
from sightrank.storage.workspace import Workspace


def stored_models(workspace: Workspace) -> list[StoredModel]:
    """Newest first."""
    deployed, outcomes = workspace.deployments.current(), workspace.outcomes.totals()
    states: dict[str | None, ModelState] = dict.fromkeys(workspace.deployments.rolled_back(), "rolled back")
    states |= {deployed.previous: "previous", deployed.canary: "canary", deployed.live: "live"}
    shares = {deployed.live: 1 - deployed.canary_share, deployed.canary: deployed.canary_share}
    return [
        StoredModel(
            id=card.id,
            state=states.get(card.id, "refused" if card.details.training.refusals else "stored"),
            live=card.id == deployed.live,
            share=shares.get(card.id, 0.0),
            kind=card.kind,
            created=card.created,
            codebook=card.encoders.codebook,
            parent=card.details.training.parent,
            metrics=card.details.metrics,
            online=_online([outcome for outcome in outcomes if outcome.model == card.id]),
        )
        for card in model_cards(workspace)
    ]


def _online(outcomes: list[Outcome]) -> LiveResults:
    impressions, clicks = sum(o.impressions for o in outcomes), sum(o.clicks for o in outcomes)
    return LiveResults(
        impressions=impressions,
        ctr=clicks / impressions if impressions else None,
        charge=sum(o.charge for o in outcomes) if impressions else None,
        calibration=sum(o.predicted for o in outcomes) / clicks if clicks else None,
    )
