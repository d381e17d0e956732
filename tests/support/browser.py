"""Headless Chromium, kept off the network."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import program

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    executable = program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_QUIET) as browser,
    ):
        yield browser


@contextmanager
def watched_page(browser, url, viewport=DESKTOP):
    """A page that must raise no script error, break no policy and ask only for what is below its URL."""
    faults, allowed = [], (url, f"blob:{url}", "data:")
    with browser.new_context(viewport=viewport) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(allowed) or faults.append(request.url))
        page.goto(url)
        yield page
    assert not faults


def overflowing(page):
    """The elements that reach past the side of the window."""
    return page.evaluate(
        """[...document.body.querySelectorAll("*:not(svg *)")]
            .filter(each => each.getBoundingClientRect().right > document.documentElement.clientWidth + 0.5)
            .map(each => each.outerHTML.slice(0, 80))"""
    )
