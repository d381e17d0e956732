from urllib.parse import quote

import pytest

from tests.support.browser import DESKTOP, chromium, watched_page
from tests.support.console import Console


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def viewport():
    return DESKTOP


@pytest.fixture
def console(browser, server, shared_shop, viewport):
    """An admin's, on the shared server. Ads whose IDs start with `console` are deleted afterwards."""
    with watched_page(browser, server.url, viewport) as page:
        (console := Console(page)).connect(shared_shop.key)
        yield console
    for ad in server.http.get("/v1/ads?after=console&limit=1000").json()["ads"]:
        if ad["ad_id"].startswith("console"):
            server.http.delete(f"/v1/ads/{quote(ad['ad_id'], safe='')}")
