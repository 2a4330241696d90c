"""Real browsers. Set CHROMIUM or FIREFOX to their paths if they are not on the PATH."""

import os
import shutil
from contextlib import contextmanager

import pytest

NAMES = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox", "firefox-esr")}


@pytest.fixture(scope="session")
def playwright():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as running:
        yield running


@pytest.fixture(scope="session", params=NAMES)
def browser(request, playwright):
    name = request.param
    if not (path := os.environ.get(name.upper()) or next(filter(None, map(shutil.which, NAMES[name])), None)):
        pytest.skip(f"{name} was not found, so the pages are not tested in it")
    if name == "firefox":  # This channel drives a Firefox that is not Playwright's own build.
        return playwright.firefox.launch(executable_path=path, channel="moz-firefox")
    return playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def chromium(browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("Playwright can do this only in Chromium")


@pytest.fixture
def visit(browser):
    """Fails on any console error, dialog or request for anything but the file itself."""
    unset = dict.fromkeys(("color_scheme", "reduced_motion", "forced_colors", "contrast"), "null")
    options = {"offline": True} if browser.browser_type.name == "chromium" else unset

    @contextmanager
    def visiting(path, width=1280, drawn=".hm image"):
        page, trouble = browser.new_page(viewport={"width": width, "height": 900}, **options), []
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        own = (path.as_uri(), "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(own) or trouble.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector(drawn)
        yield page
        page.close()
        assert not trouble

    return visiting
