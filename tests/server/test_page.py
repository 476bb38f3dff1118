"""The chat page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from chat.sample_images import noise, saved
from ktrt.server import Access
from server.scripted_engine import NAME, PATIENCE, REPLY, ScriptedEngine, scripted_model, wait_until
from server.serving_thread import served

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser, port, engine):
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE * 1000)
        yield page


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_needs_no_other_host(page, port, engine):
    urls, complaints = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    engine.reply = "<think>Hm.</think>Run `ls`:\n```sh\nls -l\n```\n世界"
    page.goto(f"http://127.0.0.1:{port}/")
    expect(page.locator("#model")).to_have_text(NAME)
    send(page, "One")
    expect(page.locator("#turns small")).to_contain_text("tokens")
    expect(page.locator(".reasoning")).to_have_text("Hm.", use_inner_text=True)
    expect(page.locator("pre")).to_have_text("ls -l")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    send(page, "Two")
    expect(page.locator("pre")).to_have_count(2)
    assert engine.last_prompt == f"[user]One[assistant]{engine.reply}[user]Two[assistant]"
    assert all(url.startswith(f"http://127.0.0.1:{port}/") for url in urls)
    assert not complaints


def test_model_output_stays_text(page, port, engine):
    markup = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
    engine.reply = f"<think>{markup}</think>{markup} **{markup}** `{markup}`\n```\n{markup}"
    response = page.goto(f"http://127.0.0.1:{port}/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    send(page, markup)
    expect(page.locator("#turns small")).to_contain_text("tokens")
    assert page.locator("#turns").inner_text().count(markup) == 6
    assert page.locator("#turns img, #turns script").count() == 0
    assert page.title() == "ktrt"


def test_stop_cancels_and_a_failure_is_shown(page, port, engine):
    engine.stall = True
    page.goto(f"http://127.0.0.1:{port}/")
    send(page, "One")
    expect(page.locator(".content")).to_have_text(REPLY)
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: engine.requests[0].cancelled)
    engine.fault = "Layer 3 gave NaN."
    send(page, "Two")
    expect(page.get_by_role("alert")).to_have_text(engine.fault)


def test_images_are_chosen_or_pasted(page, seeing_port, seeing_engine):
    seeing_engine.reset()
    page.goto(f"http://127.0.0.1:{seeing_port}/")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    files = [saved(noise(56, 28)), b"broken"]
    chooser.value.set_files([{"name": "a", "mimeType": "image/png", "buffer": f} for f in files])
    expect(page.locator("#attached img")).to_have_count(2)
    send(page, "Read")
    expect(page.get_by_role("alert")).to_contain_text("not a readable")
    page.get_by_title("Remove this image").last.click()
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "b", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.get_by_label("Message").evaluate(paste, list(saved(noise(28, 28))))
    expect(page.locator("#attached img")).to_have_count(2)
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".content")).to_have_text(REPLY)
    assert seeing_engine.last_prompt == "[user](<image><image>)(<image>)Read[assistant]"
    expect(page.locator(".user img").first).to_have_js_property("naturalWidth", 56)


def test_the_page_asks_for_the_key(page):
    with served(scripted_model(ScriptedEngine()), Access("sk-right")) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill("sk-right")
        send(page, "One")
        expect(page.locator(".content")).to_have_text(REPLY)


def test_a_page_from_another_origin_cannot_use_the_model(page, port, seeing_port, engine):
    page.goto(f"http://127.0.0.1:{seeing_port}/health")
    url = f"http://127.0.0.1:{port}/v1/completions"
    request = {"method": "POST", "mode": "no-cors", "body": '{"prompt": "x"}'}
    with page.expect_response(url) as response:
        page.evaluate("([url, request]) => { fetch(url, request) }", [url, request])
    assert (response.value.status, engine.requests) == (403, [])
