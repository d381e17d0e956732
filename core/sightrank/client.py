"""The HTTP client. A refusal raises the class in `sightrank.errors` that owns its status."""

import ipaddress
import random
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from time import sleep
from typing import Any, Self, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import httpx
import msgspec

from sightrank import api
from sightrank.canary import CanaryReport
from sightrank.errors import Invalid, SightrankError, Unavailable
from sightrank.limits import MAX_ADS_IN_A_PAGE

T = TypeVar("T")

_ERRORS = {kind.status: kind for kind in SightrankError.__subclasses__()}
_ERRORS |= {502: Unavailable, 504: Unavailable}
_WORTH_RETRYING = (429, 502, 503, 504)
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.2, 10.0
# Idle connections are closed before the server's 75 seconds, and load balancers' usual 60.
_LIMITS = httpx.Limits(max_connections=100, keepalive_expiry=50)
_JSON = {"content-type": "application/json"}


class ScoreOptions(TypedDict, total=False):
    """The keyword arguments of `Client.score`."""

    user_id: str | int | None
    features: api.FeatureValues | None
    top_k: int | None
    floor_cpm: float | None
    positions: list[int] | None
    explore: float


class Client:
    """Keeps its connections open, and may be shared between threads. Timeouts are in seconds.

    Every route may be repeated without harm, so each is retried, except `score`: an ad server
    needs that answer now or not at all.
    """

    def __init__(
        self, url: str, key: str, timeout: float = 30.0, score_timeout: float = 2.0, retries: int = 3
    ) -> None:
        if not url.lower().startswith(("http://", "https://")) or not (base := httpx.URL(url)).host:
            raise Invalid(f"{url!r} is not a URL such as http://127.0.0.1:8000", "url")
        if not ((key := key.strip()) and key.isascii() and key.isprintable()):
            raise Invalid("the key is not one that `sightrank keys create` printed", "key")
        self._server = base.netloc.decode()
        self._score_timeout = score_timeout
        self._retries = retries
        self._http = httpx.Client(
            base_url=base,
            headers={"authorization": f"Bearer {key}"},
            timeout=timeout,
            limits=_LIMITS,
            # Given a transport, httpx ignores the environment's proxies.
            transport=httpx.HTTPTransport(limits=_LIMITS) if _is_loopback(base.host) else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def score(
        self,
        candidates: Iterable[api.Candidate],
        *,
        user_id: str | int | None = None,
        features: api.FeatureValues | None = None,
        top_k: int | None = None,
        floor_cpm: float | None = None,
        positions: list[int] | None = None,
        explore: float = 0.0,
    ) -> api.ScoreResponse:
        """Ranks candidates by eCPM or, with `explore`, by that many standard deviations above it."""
        request = api.ScoreRequest(list(candidates), user_id, features, top_k, floor_cpm, positions, explore)
        body = _encode(request)
        options: dict[str, Any] = {"content": body, "headers": _JSON, "timeout": self._score_timeout}
        response = self._attempt("POST", "/v1/score", options)
        if isinstance(response, httpx.NetworkError | httpx.RemoteProtocolError):
            # A kept connection may have just been closed, and a new one costs no wait.
            response = self._attempt("POST", "/v1/score", options)
        return _decoded(self._checked(response), api.ScoreResponse)

    def explain(
        self, candidates: Iterable[api.Candidate], **options: Unpack[ScoreOptions]
    ) -> api.Explanation:
        """Takes what `score` does, and says what each feature added to each score. It is not recorded."""
        return self._send_json(
            "POST", "/v1/explain", api.ScoreRequest(list(candidates), **options), api.Explanation
        )

    def put_ad(
        self, ad_id: str | int, image: bytes | Path | None = None, features: Mapping[str, Any] | None = None
    ) -> api.AdRecord:
        """Creates an ad, or replaces its picture and all its features."""
        parts: dict[str, tuple[str | None, bytes]] = {"features": (None, _encode(dict(features or {})))}
        if image is not None:
            parts["image"] = _image_part(image)
        return _decoded(self._send("PUT", _path("ad", ad_id), files=parts), api.AdRecord)

    def put_image(self, ad_id: str | int, image: bytes | Path) -> api.AdRecord:
        """Replaces an ad's picture, and keeps its features."""
        response = self._send("PUT", f"{_path('ad', ad_id)}/image", files={"image": _image_part(image)})
        return _decoded(response, api.AdRecord)

    def patch_ad(
        self, ad_id: str | int, features: Mapping[str, Any] | None = None, status: api.AdStatus | None = None
    ) -> api.AdRecord:
        """Sets some of an ad's features, of which None removes one, or pauses or resumes it."""
        patch = api.AdPatch(None if features is None else dict(features), status)
        return self._send_json("PATCH", _path("ad", ad_id), patch, api.AdRecord)

    def change_ads(self, changes: Iterable[api.AdChange]) -> api.AdChangeResults:
        """Patches or creates many ads. A refused change raises nothing, and is told in its result."""
        return self._send_json("POST", "/v1/ads", api.AdChanges(list(changes)), api.AdChangeResults)

    def list_ads(
        self,
        *,
        limit: int = 100,
        after: str | None = None,
        status: api.AdStatus | None = None,
        advertiser: str | None = None,
    ) -> api.AdPage:
        """One page of the ads that the key may see. Its `next` is the following page's `after`."""
        query = {"limit": limit, "after": after, "status": status, "advertiser": advertiser}
        given = {name: value for name, value in query.items() if value is not None}
        return _decoded(self._send("GET", "/v1/ads", params=given), api.AdPage)

    def iter_ads(
        self, *, status: api.AdStatus | None = None, advertiser: str | None = None
    ) -> Iterator[api.AdRecord]:
        """Every ad that the key may see, fetched a page at a time."""
        after: str | None = ""
        while after is not None:
            page = self.list_ads(limit=MAX_ADS_IN_A_PAGE, after=after, status=status, advertiser=advertiser)
            yield from page.ads
            after = page.next

    def get_ad(self, ad_id: str | int) -> api.AdRecord:
        return _decoded(self._send("GET", _path("ad", ad_id)), api.AdRecord)

    def delete_ad(self, ad_id: str | int) -> None:
        self._send("DELETE", _path("ad", ad_id))

    def similar_ads(self, ad_id: str | int, limit: int = 10) -> list[api.LookAlike]:
        """Look-alikes among the ads that the key may see, nearest first."""
        response = self._send("GET", f"{_path('ad', ad_id)}/similar", params={"limit": limit})
        return _decoded(response, api.LookAlikes).similar

    def thumbnail(self, ad_id: str | int) -> bytes:
        """A small JPEG of an ad's picture."""
        return self._send("GET", f"{_path('ad', ad_id)}/thumbnail").content

    def post_events(self, events: Iterable[api.Event]) -> int:
        """Reports impressions and clicks, and returns how many were accepted."""
        return self._send_json("POST", "/v1/events", api.EventBatch(list(events)), api.Accepted).accepted

    def put_user(self, user_id: str | int, features: Mapping[str, Any]) -> api.Profile:
        """Replaces a user's stored request features."""
        return self._send_json("PUT", _path("user", user_id), api.ProfileUpdate(dict(features)), api.Profile)

    def get_user(self, user_id: str | int) -> api.Profile:
        return _decoded(self._send("GET", _path("user", user_id)), api.Profile)

    def delete_user(self, user_id: str | int) -> None:
        """Removes any profile, and keeps the user out of later logs and models."""
        self._send("DELETE", _path("user", user_id))

    def models(self) -> api.Models:
        return _decoded(self._send("GET", "/v1/models"), api.Models)

    def stored_models(self) -> list[api.StoredModel]:
        """Every model, newest first, with its state, validation metrics and live results."""
        return _decoded(self._send("GET", "/v1/models/stored"), api.StoredModels).models

    def training_report(self, model_id: str = "live") -> str:
        """A model's training report, as HTML."""
        return self._send("GET", f"{_path('model', model_id)}/report").text

    def canary_report(self) -> CanaryReport:
        """The canary against the live model, with a verdict. Without a canary it raises `Conflict`."""
        return _decoded(self._send("GET", "/v1/models/canary"), CanaryReport)

    def health(self) -> api.Readiness:
        """Answers for as long as the process does; `ready` is what `/readyz` goes by."""
        return _decoded(self._send("GET", "/healthz"), api.Readiness)

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._send("GET", "/metrics").text

    def _send_json(self, method: str, path: str, message: object, answer: type[T]) -> T:
        return _decoded(self._send(method, path, content=_encode(message), headers=_JSON), answer)

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        outcome = self._attempt(method, path, options)
        for retry in range(self._retries):
            if (pause := _pause(outcome, retry)) is None:
                break
            sleep(pause)
            outcome = self._attempt(method, path, options)
        return self._checked(outcome)

    def _attempt(
        self, method: str, path: str, options: dict[str, Any]
    ) -> httpx.Response | httpx.RequestError:
        try:
            return self._http.request(method, path, **options)
        except httpx.RequestError as error:
            return error

    def _checked(self, outcome: httpx.Response | httpx.RequestError) -> httpx.Response:
        if isinstance(outcome, httpx.RequestError):
            cause = outcome or type(outcome).__name__
            raise Unavailable(f"{self._server} did not answer: {cause}") from outcome
        if outcome.is_success:
            return outcome
        try:
            problem = msgspec.json.decode(outcome.content, type=api.Problem)
        except msgspec.DecodeError:
            status = f"{outcome.status_code} {outcome.reason_phrase}"
            problem = api.Problem(f"{self._server} answered {status}", None)
        raise _ERRORS.get(outcome.status_code, SightrankError)(problem.error, problem.field)


def _pause(outcome: httpx.Response | httpx.RequestError, retry: int) -> float | None:
    """Seconds to wait, or None to give up. Jitter keeps clients from returning together."""
    asked = ""
    if isinstance(outcome, httpx.Response):
        if outcome.status_code not in _WORTH_RETRYING:
            return None
        asked = outcome.headers.get("retry-after", "")
    if (least := float(asked) if asked.isdecimal() else 0.0) > _MAX_PAUSE_SECONDS:
        return None
    return least + random.uniform(0.5, 1) * min(_FIRST_PAUSE_SECONDS * 2.0**retry, _MAX_PAUSE_SECONDS)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _path(noun: str, value: str | int) -> str:
    """Dots are escaped too, or the ID `..` would name another route."""
    if value == "":
        raise Invalid(f"{noun}_id is empty", f"{noun}_id")
    return f"/v1/{noun}s/{quote(str(value), safe='').replace('.', '%2E')}"


def _image_part(image: bytes | Path) -> tuple[str, bytes]:
    return "image", image if isinstance(image, bytes) else Path(image).read_bytes()


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays, without importing it."""
    if not hasattr(value, "tolist"):
        raise Invalid(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def _decoded(response: httpx.Response, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        raise SightrankError(f"{response.url.host} did not answer as Sightrank does: {error}") from None
