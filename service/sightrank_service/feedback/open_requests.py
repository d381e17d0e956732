"""What a joiner remembers of a request while its click window is open, so that each event counts once."""

import msgspec

from sightrank.features.ads import PICTURE_DIGITS
from sightrank.storage.encodings import content_hash
from sightrank_service.feedback.events import Reported
from sightrank_service.feedback.served import Served


class Rated(msgspec.Struct, array_like=True, gc=False):
    """The little of `Served` that the live figures need. `others` has other corrected models' pCTRs."""

    model_pctr: float
    factor: float
    new_ad: bool
    picture: str
    others: dict[str, float] | None


class Slot(msgspec.Struct, array_like=True, gc=False):
    """One ad on a request. It has no `rated` if its record was not found."""

    reported: Reported
    rated: Rated | None = None


class OpenRequest(msgspec.Struct, array_like=True, gc=False):
    """The other fields are empty until some slot's record is found."""

    slots: dict[str, Slot]
    scored: float = 0.0
    model: str = ""
    user_hash: str = ""

    def rate(self, slot: Slot, served: Served, others: dict[str, float] | None) -> Rated:
        if not self.model:
            self.scored, self.model = served.scored, served.model
            self.user_hash = content_hash(served.user_id) if served.user_id else ""
        picture = (served.image_sha256 or "")[:PICTURE_DIGITS]
        slot.rated = Rated(served.model_pctr, served.factor, served.new_ad, picture, others)
        return slot.rated


class Change(msgspec.Struct, gc=False):
    """What a batch told of an impression. `before` is what the live figures hold of it, if anything."""

    request: OpenRequest
    ad_id: str
    rated: Rated
    before: Reported | None
    after: Reported


encode_request = msgspec.msgpack.Encoder().encode
decode_request = msgspec.msgpack.Decoder(OpenRequest).decode
