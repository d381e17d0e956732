"""What the fault tests send to servers, and expect of them."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.processes import eventually

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs" / "operations.md"


def documented(comment):
    """The shell line that the manual gives under this comment."""
    return re.search(rf"^# {re.escape(comment)}\n(.+)$", MANUAL.read_text(), re.MULTILINE)[1]


def same(pctr):
    return pytest.approx(pctr, rel=1e-5)


def knows(server, ad_id):
    answer = server.score([ad_id])
    return not answer["unknown_ads"] and not answer["deleted_ads"]


def accepted(send):
    """Sends again after a 503, as clients must: on a starved machine a healthy store can look hung."""

    def answered():
        response = send()
        return response if response.status_code != 503 else None

    response = eventually(answered, 30)
    assert response.status_code == 200, response.text
    return response.json()


def put(server, ad_id, picture=None, **features):
    return accepted(lambda: server.upload(ad_id, picture, features))


def assert_try_again(response, cause):
    assert response.status_code == 503, response.text
    assert int(response.headers["Retry-After"]) >= 1
    assert cause in response.json()["error"]


@contextmanager
def repeatedly(*calls, most=20_000):
    """Runs each call over and over in a thread of its own. The first failure of any is raised at the end."""
    stop, results = threading.Event(), []

    def repeat(call):
        for _ in range(most):
            results.append(call())
            if stop.wait(0.005):
                return

    with ThreadPoolExecutor(len(calls)) as pool:
        threads = [pool.submit(repeat, call) for call in calls]
        try:
            yield results
        finally:
            stop.set()
    for thread in threads:
        thread.result()
