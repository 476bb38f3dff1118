"""The chat page in Chromium: sending, stopping, failures and the key."""

import contextlib

from playwright.sync_api import expect

from chat.sample_images import noise, saved
from chat.sample_tokenizers import BYTE_EOS
from ktrt.engine.request import Token
from ktrt.server import Access
from server.relay import Relay
from server.scripted_engine import NAME, REPLY, ScriptedEngine, scripted_model, wait_until
from server.serving_thread import served

pytest_plugins = ["server.page_fixtures"]


def test_a_conversation_stays_text_and_needs_no_other_host(profile, open_tab, port, engine):
    urls, complaints = [], []
    profile.on("request", lambda request: urls.append(request.url))
    profile.on("console", lambda message: complaints.append(message.text))
    markup = "<img src=x onerror=alert(1)><script>alert(1)</script>"
    engine.reply = (
        f"<think>{markup}</think>{markup} **{markup}** ![a](http://127.0.0.1:1/a.png)\n\n"
        f"|a|\n|-:|\n|`{markup}`|\n```\n{markup}"
    )
    tab = open_tab()
    expect(tab.page.locator("#model")).to_have_text(NAME)
    expect(tab.page.get_by_label("API key")).to_be_hidden()
    tab.ask(markup)
    assert tab.page.locator("#turns").inner_text().count(markup) == 6
    assert tab.page.locator("#turns img, #turns script").count() == 0
    expect(tab.page.locator(".reasoning")).to_have_text(markup)
    expect(tab.page.locator("td")).to_have_css("text-align", "right")
    expect(tab.page.locator("#turns small")).to_contain_text(f"{len(engine.reply) + 1} tokens")
    tab.ask("Two")
    assert engine.last_prompt == f"[user]{markup}[assistant]{engine.reply}[user]Two[assistant]"
    assert all(url.startswith(f"http://127.0.0.1:{port}/") for url in urls)
    assert not complaints
    policy = profile.request.get(tab.page.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "trusted-types 'none'" in policy


def test_a_long_prompt_shows_its_progress_and_then_the_timings(open_tab, engine):
    engine.stall, engine.reply, engine.cached_tokens = True, "", 20
    tab = open_tab()
    tab.send("a" * 503)
    request, waiting = engine.requests[0], tab.page.locator(".waiting")
    wait_until(lambda: request.progress.prompt_tokens)
    request.progress.prompt_tokens = 120
    expect(waiting).to_have_text("Reading the prompt: 120 of 520 tokens, about 8 s left")
    expect(tab.page.get_by_role("progressbar")).to_have_js_property("value", 120 / 520)
    request.progress.prompt_tokens = 520
    tab.go_on("Hi")
    expect(waiting).to_be_hidden()
    request.progress.new_tokens, request.progress.decoded = 3, request.progress.prefilled + 0.5
    request.on_event(Token(BYTE_EOS, "stop"))
    figures = "3 tokens at 4.0 tokens/s · prompt: 500 tokens at 250 tokens/s, 20 cached"
    expect(tab.page.locator("#turns small")).to_have_text(figures)


def test_send_and_stop_do_only_their_own_jobs(open_tab, engine):
    engine.stall = True
    tab = open_tab()
    tab.box.press_sequentially("a")
    tab.box.press("Shift+Enter")
    tab.box.press_sequentially("b")
    tab.button("Send").dblclick(delay=30)
    expect(tab.replies).to_have_text(REPLY)
    expect(tab.box).to_be_focused()
    tab.type_and_enter("Draft")
    assert [request.cancelled for request in engine.requests] == [False]

    tab.button("Stop").dblclick(delay=30)
    wait_until(lambda: engine.requests[0].cancelled)
    expect(tab.alert).to_have_text("Cut short. You stopped it.")
    expect(tab.questions).to_have_count(1)
    expect(tab.box).to_have_value("Draft")
    expect(tab.box).to_be_focused()

    engine.reply = ""
    tab.send("Two")
    tab.box.fill("Three")
    tab.box.press("Escape")
    expect(tab.alert.last).to_have_text("No reply. You stopped it.")
    tab.send("Three")
    assert engine.last_prompt == f"[user]a\nb[assistant]{REPLY}[user]Two\n\nThree[assistant]"


def test_a_dead_server_is_explained_and_the_reply_retried(open_tab, port, engine):
    engine.stall = True
    with contextlib.closing(Relay(port)) as relay:
        tab = open_tab(relay.port)
        tab.send("One")
        expect(tab.replies).to_have_text(REPLY)
        tab.box.fill("Draft")
        relay.dead = True
        expect(tab.alert).to_contain_text("Cut short. The connection to the server was lost")
        expect(tab.page.get_by_role("status")).to_contain_text("Not connected")
        tab.button("Retry").click()
        expect(tab.alert).to_contain_text("The server cannot be reached")
        expect(tab.replies).to_have_text(REPLY)

        relay.dead = False
        engine.stall, engine.reply, engine.fault = False, "Half", "Layer 3 gave NaN."
        tab.button("Retry").click()
        expect(tab.alert).to_have_text("Cut short. Layer 3 gave NaN.")
        expect(tab.replies).to_have_text("Half")

        engine.reply, engine.fault = "a" * 2000, None
        tab.button("Retry").click()
        expect(tab.alert).to_contain_text("Cut short. The reply reached the limit")

        engine.reply = "Whole"
        tab.button("Retry").click()
        expect(tab.replies).to_have_text("Whole")
        expect(tab.alert).to_have_count(0)
        expect(tab.page.get_by_text("Not connected")).to_be_hidden()
    assert engine.last_prompt == "[user]One[assistant]"
    expect(tab.box).to_have_value("Draft")
    expect(tab.box).to_be_focused()


def test_a_refused_message_can_be_edited_and_spoils_no_other(open_tab, seeing_port, seeing_engine):
    seeing_engine.reset()
    tab = open_tab(seeing_port, seeing_engine)
    attached = tab.page.locator("#attached img")
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Image").click()
    files = [saved(noise(56, 28)), b"broken"]
    chooser.value.set_files([{"name": "a", "mimeType": "image/png", "buffer": f} for f in files])
    expect(attached).to_have_count(2)
    tab.type_and_enter("Read")
    expect(tab.alert).to_contain_text("not a readable")
    tab.box.fill("this")
    tab.button("Edit").click()
    tab.button("Remove this image").last.click()
    tab.paste_image(saved(noise(28, 28)))
    expect(attached).to_have_count(2)
    tab.button("Send").click()
    expect(tab.button("Copy reply")).to_be_visible()
    first = "[user](<image><image>)(<image>)Read\n\nthis[assistant]"
    assert seeing_engine.last_prompt == first

    tab.type_and_enter("long " * 300)
    expect(tab.alert).to_contain_text("No reply. The prompt is too long")
    tab.ask("Short")
    assert seeing_engine.last_prompt == f"{first}{REPLY}[user]Short[assistant]"
    expect(tab.questions).to_have_count(3)


def test_the_key_is_asked_for_and_kept_only_as_told(open_tab):
    engine = ScriptedEngine()
    model = scripted_model(engine)

    def enter(tab, key):
        tab.page.get_by_label("API key").fill(key)
        tab.button("Connect").click()

    with served(model, Access("sk-right")) as port:
        tab = open_tab(port, engine)
        problem = tab.page.locator("#key-problem")
        expect(problem).to_have_text("This server needs an API key.")
        expect(tab.page.get_by_label("API key")).to_be_focused()
        tab.type_and_enter("One")
        expect(tab.button("Retry")).to_be_visible()
        for wrong in ("sk-wrong", "sk-世界"):
            enter(tab, wrong)
            expect(problem).to_have_text("The API key is wrong.")
        enter(tab, " sk-right ")
        expect(tab.replies).to_have_text(REPLY)
        expect(problem).to_be_hidden()
        tab.page.reload()
        expect(tab.page.locator("#model")).to_have_text(NAME)
        assert "sk-right" not in tab.page.evaluate("JSON.stringify(localStorage)")

        other = open_tab(port, engine)
        other.page.get_by_label("Remember it").check()
        enter(other, "sk-right")
        expect(other.page.locator("#model")).to_have_text(NAME)
        other.page.evaluate("sessionStorage.clear()")
        other.page.reload()
        other.button("Settings").click()
        other.button("Forget the key").click()
        expect(other.alert).to_have_text("This server needs an API key.")
        assert "sk-right" not in other.page.evaluate("JSON.stringify(localStorage)")


def test_a_page_from_another_origin_cannot_use_the_model(profile, port, seeing_port, engine):
    page = profile.new_page()
    page.goto(f"http://127.0.0.1:{seeing_port}/health")
    url = f"http://127.0.0.1:{port}/v1/completions"
    request = {"method": "POST", "mode": "no-cors", "body": '{"prompt": "x"}'}
    with page.expect_response(url) as response:
        page.evaluate("([url, request]) => { fetch(url, request) }", [url, request])
    assert (response.value.status, engine.requests) == (403, [])
