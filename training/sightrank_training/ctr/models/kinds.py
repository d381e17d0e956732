"""Builds the model that a spec asks for. To add a kind, give it a case here and a name in `ModelKind`."""

from functools import partial

from sightrank.errors import Invalid
from sightrank.features.ads import EncoderVersions
from sightrank.features.types import Side
from sightrank.spec import Spec
from sightrank_training.ctr.models.base import CtrModel, Part
from sightrank_training.ctr.models.factorized import Factorized
from sightrank_training.ctr.models.fields import Fields, picture_field
from sightrank_training.ctr.models.two_tower import TwoTower
from sightrank_training.ctr.models.usm import POOLS, Usm
from sightrank_training.ctr.models.visual import CodebookWeights
from sightrank_training.ctr.models.wide_deep import CROSSES, WideDeep

_WIDTH, _TOWER_WIDTH = 16, 30
_PAPER_HIDDEN = [100, 75, 50, 25]
# Stored rows grow with the square of the ad fields, so the default takes as few as the paper does.
_USM_FIELDS: dict[Side, int] = {"request": 3, "ad": 2}


def build_model(
    spec: Spec, encoders: EncoderVersions, codebook: CodebookWeights | None, parts: tuple[Part, ...] = ()
) -> CtrModel:
    model, width = spec.model, spec.model.embedding_dim or (_TOWER_WIDTH if "tower" in parts else _WIDTH)
    fields = partial(Fields, spec, encoders, codebook)
    hidden = model.hidden or _PAPER_HIDDEN
    match model.kind:
        case "factorized":
            return Factorized(fields(1 + width + 1), spec, parts)
        case "two_tower":
            return TwoTower(fields(1 + width), model)
        case "lr":
            return WideDeep(fields(1), wide=True, crosses=0, hidden=[])
        case "deep":
            return WideDeep(fields(1 + width), wide=False, crosses=0, hidden=hidden)
        case "wide_deep":
            return WideDeep(fields(1 + width + CROSSES), wide=True, crosses=CROSSES, hidden=hidden)
        case "wide_deep_usm":
            if width < POOLS[0][0]:
                raise Invalid(f"model.embedding_dim must be at least {POOLS[0][0]} for USM")
            built = fields(1 + width + CROSSES)
            usm = partial(Usm, *_usm_fields(spec, built), model.usm_rank, width)
            return WideDeep(built, wide=True, crosses=CROSSES, hidden=hidden, usm=usm)


def _usm_fields(spec: Spec, fields: Fields) -> tuple[list[int], list[int]]:
    """Each side's USM fields, by index. The default prefers lists and text, and then IDs and the picture."""

    def preference(name: str) -> int:
        return 1 if name not in spec.features else 2 if spec.features[name].kind.is_scalar else 0

    names = {side: fields.names[side] for side in _USM_FIELDS}
    chosen = spec.model.usm_fields or [
        n for s, most in _USM_FIELDS.items() for n in sorted(names[s], key=preference)[:most]
    ]
    known = [*names["request"], *names["ad"]]
    if unknown := set(chosen) - {*known, picture_field(spec)}:
        raise Invalid(f"model.usm_fields: {sorted(unknown)} are not among the request and ad fields, {known}")
    request, ad = ([place for place, name in enumerate(side) if name in chosen] for side in names.values())
    if len(request) + len(ad) < 2 or (len(request) + len(ad) > 5 and not (request and ad)):
        raise Invalid("model.usm_fields: USM needs two fields or more, and past five, some from each side")
    return request, ad
