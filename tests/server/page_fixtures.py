"""A pytest plugin with Chromium, and a user of the chat page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ktrt.engine.request import Token
from server.scripted_engine import BYTES, PATIENCE, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Tab:
    def __init__(self, page, engine):
        self.page = page
        self.engine = engine
        self.box = page.get_by_label("Message")
        self.questions = page.locator(".user")
        self.replies = page.locator(".content")
        self.alert = page.get_by_role("alert")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        """Returns once the engine has the request."""
        count = len(self.engine.requests)
        self.type_and_enter(text)
        wait_until(lambda: len(self.engine.requests) > count)

    def type_and_enter(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        """Returns once the reply has ended."""
        self.send(text)
        expect(self.button("Stop")).to_be_hidden()

    def go_on(self, text):
        """Adds to a stalled reply."""
        for token in BYTES.encode(text).ids:
            self.engine.requests[-1].on_event(Token(token))

    def paste_image(self, data):
        paste = """(box, bytes) => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "b", { type: "image/png" }));
            box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }"""
        expect(self.button("Image")).to_be_visible()
        self.box.evaluate(paste, list(data))


@pytest.fixture(scope="module")
def chromium():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def profile(chromium):
    """A browser's storage and tabs. No script in them may throw."""
    errors = []
    with chromium.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda error: errors.append(error.error))
        yield context
    assert not errors


@pytest.fixture
def open_tab(profile, port, engine):
    def open_tab(port=port, engine=engine):
        page = profile.new_page()
        page.goto(f"http://127.0.0.1:{port}/")
        return Tab(page, engine)

    return open_tab
