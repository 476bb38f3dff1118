"""The chat page in Chromium never loses what the user typed."""

from playwright.sync_api import expect

from chat.sample_images import noise, saved
from server.scripted_engine import REPLY, wait_until

pytest_plugins = ["server.page_fixtures"]

FILL_STORAGE = """() => {
    for (let size = 2 ** 22, count = 0; size >= 1; size /= 2) {
        try { for (;;) localStorage.setItem(count++, "x".repeat(size)); } catch {}
    }
}"""
TURN_STORAGE_OFF = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
    Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""
COUNT_IMAGES = """() => new Promise((resolve) => {
    indexedDB.open("ktrt").onsuccess = ({ target }) => {
        const count = target.result.transaction("images").objectStore("images").count();
        count.onsuccess = () => resolve(count.result);
    };
})"""
ASKS_BEFORE_CLOSING = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"


def test_a_reload_in_mid_reply_keeps_everything(open_tab, seeing_port, seeing_engine):
    seeing_engine.reset()
    seeing_engine.stall = True
    tab = open_tab(seeing_port, seeing_engine)
    attached = tab.page.locator("#attached img")
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Temperature").fill("0.25")
    tab.paste_image(saved(noise(56, 28)))
    expect(attached).to_have_count(1)
    tab.send("One")
    tab.paste_image(saved(noise(28, 28)))
    expect(attached).to_have_count(1)
    tab.box.fill("Draft")
    tab.go_on(" More")
    expect(tab.replies).to_have_text(f"{REPLY} More")

    tab.page.reload()
    expect(tab.replies).to_have_text(f"{REPLY} More")
    expect(tab.alert).to_contain_text("Cut short.")
    expect(tab.button("Retry")).to_be_visible()
    expect(tab.questions.locator("img")).to_have_js_property("naturalWidth", 56)
    expect(tab.box).to_have_value("Draft")
    tab.send("Two")
    assert seeing_engine.last_prompt == (
        f"[system]Be brief.[user](<image><image>)One[assistant]{REPLY} More"
        "[user](<image>)Two[assistant]"
    )
    assert seeing_engine.requests[-1].sampling.temperature == 0.25

    assert tab.page.evaluate(COUNT_IMAGES) == 2
    # An image is spared for its first seconds.
    tab.page.evaluate("() => { const now = Date.now; Date.now = () => now() + 60000 }")
    tab.page.on("dialog", lambda dialog: dialog.accept())
    tab.button("Chats").click()
    tab.button("Delete One").click()
    expect(tab.questions).to_have_count(0)
    wait_until(lambda: tab.page.evaluate(COUNT_IMAGES) == 0)
    assert "Two" not in tab.page.evaluate("JSON.stringify(localStorage)")


def test_new_chat_can_be_undone_even_after_a_reload(open_tab, engine):
    engine.stall = True
    tab = open_tab()
    tab.send("One")
    expect(tab.replies).to_have_text(REPLY)
    tab.box.fill("Draft")
    tab.button("New chat").dblclick()
    expect(tab.questions).to_have_count(0)
    expect(tab.box).to_have_value("Draft")
    expect(tab.box).to_be_focused()
    tab.button("Undo").click()
    expect(tab.replies).to_have_text(REPLY)
    expect(tab.alert).to_contain_text("You stopped it")
    expect(tab.box).to_have_value("Draft")

    tab.button("New chat").click()
    tab.send("Two")
    assert engine.last_prompt == "[user]Two[assistant]"
    tab.page.evaluate("localStorage['ktrt.chat.damaged'] = '{\"turns\": [null'")
    tab.page.reload()
    expect(tab.questions).to_have_text(["Two"])
    tab.button("Chats").click()
    expect(tab.page.locator("dialog .open span")).to_have_text(["Two", "One"])
    tab.page.locator("dialog .open").last.click()
    expect(tab.questions).to_have_text(["One"])


def test_two_tabs_share_a_chat_until_they_disagree(open_tab):
    first = open_tab()
    first.ask("One")
    second = open_tab()
    second.ask("Two")
    expect(first.questions).to_have_text(["One", "Two"])
    expect(first.button("Copy reply")).to_have_count(2)

    first.box.fill("Mine")
    expect(second.box).to_have_value("Mine")
    second.ask("Three")
    expect(first.page.get_by_role("status")).to_contain_text("a copy")
    for tab, questions, draft in (first, 2, "Mine"), (second, 3, ""):
        tab.page.reload()
        expect(tab.questions).to_have_count(questions)
        expect(tab.box).to_have_value(draft)


def test_full_storage_is_told_until_there_is_room(open_tab):
    tab = open_tab()
    tab.ask("Old " * 200)
    tab.button("New chat").click()
    tab.page.evaluate(FILL_STORAGE)
    assert not tab.page.evaluate(ASKS_BEFORE_CLOSING)
    tab.ask("One")
    expect(tab.alert).to_contain_text("storage is full")
    assert tab.page.evaluate(ASKS_BEFORE_CLOSING)

    tab.page.on("dialog", lambda dialog: dialog.accept())
    tab.button("Chats").click()
    tab.page.get_by_role("button", name="Delete Old").click()
    tab.button("Close").click()
    expect(tab.alert).to_have_count(0)
    tab.page.reload()
    expect(tab.questions).to_have_text(["One"])


def test_without_storage_the_page_works_and_says_so(profile, open_tab, seeing_port, seeing_engine):
    seeing_engine.reset()
    profile.add_init_script(TURN_STORAGE_OFF)
    tab = open_tab(seeing_port, seeing_engine)
    expect(tab.alert).to_contain_text("storage is turned off")
    tab.paste_image(saved(noise(28, 28)))
    expect(tab.page.locator("#attached img")).to_have_count(1)
    tab.ask("One")
    tab.button("New chat").click()
    tab.button("Undo").click()
    tab.ask("Two")
    assert seeing_engine.last_prompt == f"[user](<image>)One[assistant]{REPLY}[user]Two[assistant]"
    assert tab.page.evaluate(ASKS_BEFORE_CLOSING)
