"""The chat page's Markdown, in Chromium."""

import random
import re
import string

import pytest
from playwright.sync_api import expect

pytest_plugins = ["server.page_fixtures"]

AS_WRITTEN = [
    "x**2 + y**2",
    "(a+b)**2 + (c+d)**2 and x**(1/2) + y**(1/2) and x**-1 * y**-1",
    "a*b*c",
    "2*3*4 and 2 * 3 * 4 and 2 ** 3 ** 4",
    "计算x**2和y**2，长**2 + 宽**2，x*长 + y*宽",
    "体积=长*宽*高，3米*4米*5米",
    "__init__ and __init__.py and _private_ and snake_case_name",
    "*args, **kwargs",
    "函数接受**kwargs和**opts",
    "*p = (int*)q; /*x*/ char **argv",
    "*.py or foo.* or src/**/*.js or **/node_modules/**",
    "COUNT(*) and COUNT(*), '*' or '*'",
    r"\(x\) and \[ y \] and \(a *b* c\) and $a^*$ or $b^*$ and \{1, 2\}",
    "\\[\na\n- b \\\\\n+ c\n\\]",
    "$$\n# a\n$$",
    r"C:\Users\_me\*.txt and \\server\share\[old] and C:\dir\ and \d+\.\*",
    "line \\\nnext",
    "<div> List<String> <!-- note --> <std::vector> <a@b.org> <br>",
    "&amp; &lt; &#35; &copy;",
    "handlers[name](event) and [x](javascript:alert(1)) and ![y](data:image/png;base64,AA)",
    "[1]: notes",
    "main.py and README.md",
    ">>> 1 + 1",
    ">= 5",
    "* * * * * backup",
    "if x:\n    y()",
    "Title\n=====",
    "a[0]\n~~~~~~^^^",
    "~5 to ~10, $5 or $6, ****",
]
FORMATTED = {
    "**bold**, *italic*, ***both*** ~~no~~": (
        "<p><strong>bold</strong>, <em>italic</em>, <em><strong>both</strong></em> <s>no</s></p>"
    ),
    "**a *b*** (*c*)": "<p><strong>a <em>b</em></strong> (<em>c</em>)</p>",
    "**use x**2 and *args**": "<p><strong>use x**2 and *args</strong></p>",
    "**`a*b`**/**.env**": "<p><strong><code>a*b</code></strong>/<strong>.env</strong></p>",
    "**Note:**this **A**pple": "<p><strong>Note:</strong>this <strong>A</strong>pple</p>",
    "这是**重点**和*斜体*文字": "<p>这是<strong>重点</strong>和<em>斜体</em>文字</p>",
    "**注意：**用**Python**写**“它”**吧": (
        "<p><strong>注意：</strong>用<strong>Python</strong>写<strong>“它”</strong>吧</p>"
    ),
    "## C#\ntext\n---\n> quote": "<h2>C#</h2><p>text</p><hr><blockquote><p>quote</p></blockquote>",
    "3. a\n7. b": '<ol><li value="3"><p>a</p></li><li value="7"><p>b</p></li></ol>',
    "|a|b|\n|-|-|\n|`x|y`|1|\n|2|p \\| q|r|": (
        '<div class="table"><table><thead><tr><th>a</th><th>b</th></tr></thead><tbody>'
        "<tr><td><code>x|y</code></td><td>1</td></tr><tr><td>2</td><td>p | q|r</td></tr>"
        "</tbody></table></div>"
    ),
}
INNER = "# Title\n```python\nx = 1\n```\nRun:\n```\nx\n```\nEnd"
# Each has its code, and the paragraphs around that.
FENCED = {
    "```print(1)```\nAfter": (["print(1)"], ["After"]),
    f"````\n{INNER}\n````\nAfter": ([INNER], ["After"]),
    f"```markdown\n{INNER}\n```\nAfter\n```sh\nls\n```": ([INNER, "ls"], ["After"]),
    "```\na\n```\nBetween:\n```\nb\n```": (["a", "b"], ["Between:"]),
    "Try: ```py\nx\n```\nAfter": (["x"], ["Try:", "After"]),
    "1. Do:\n   ```py\n   if x:\n       y\n   ```\n2. End": (["if x:\n    y"], ["Do:", "End"]),
    "- Do:\n        ```\n        x\n\n          y\n        ```": (["x\n\n  y"], ["Do:"]),
    "1. Do:\n   ```\nif x:\n    y\n   ```\n2. End": (["if x:\n    y"], ["Do:", "End"]),
    "> ~~~\n> a\n> ~~~\nAfter": (["a"], ["After"]),
    "Open\n```py\n# **a**\n\tb": (["# **a**\n\tb"], ["Open"]),
}
# It grows the text a character at a time, as a reply does.
RENDER = """async (text) => {
    const { markdownTree } = await import("./static/markdown/tree.js");
    const { patch } = await import("./static/patch.js");
    const content = Object.assign(document.createElement("div"), { className: "content" });
    document.querySelector("#turns").replaceChildren(content);
    for (let end = 1; end <= text.length; end++) patch(content, markdownTree(text.slice(0, end)));
    const all = (selector) => [...content.querySelectorAll(selector)];
    return {
        shown: content.innerText,
        html: content.innerHTML,
        code: all("pre").map((each) => each.textContent),
        paragraphs: all("p").map((each) => each.textContent),
        links: all("a").map((each) => [each.textContent, each.href, each.rel]),
    };
}"""
ALL_TEXT = """async (texts) => {
    const { markdownTree } = await import("./static/markdown/tree.js");
    const textOf = (node) => (node.tag === "button" ? "" : node.children?.map(textOf) ?? node);
    return texts.map((text) => markdownTree(text).map(textOf).join());
}"""
SELECT = """(content, text) => {
    const node = content.lastChild.lastChild;
    const start = node.data.indexOf(text);
    getSelection().setBaseAndExtent(node, start, node, start + text.length);
}"""
COUNT_REMOVALS = """(content) => {
    window.removed = 0;
    const count = (records) => records.forEach((each) => (removed += each.removedNodes.length));
    new MutationObserver(count).observe(content, { childList: true, subtree: true });
}"""
BELOW = "(main) => main.scrollHeight - main.scrollTop - main.clientHeight"


@pytest.fixture(scope="module")
def idle_page(chromium, port):
    with chromium.new_page() as page:
        page.goto(f"http://127.0.0.1:{port}/")
        yield page


@pytest.fixture
def render(idle_page):
    return lambda text: idle_page.evaluate(RENDER, text)


@pytest.mark.parametrize("text", AS_WRITTEN)
def test_what_only_looks_like_markup_shows_as_written(render, text):
    result = render(text)
    assert (result["shown"], result["links"]) == (text, [])


@pytest.mark.parametrize("text", FORMATTED)
def test_markup(render, text):
    assert render(text)["html"] == FORMATTED[text]


@pytest.mark.parametrize("text", FENCED)
def test_fences(render, text):
    result = render(text)
    assert (result["code"], result["paragraphs"]) == FENCED[text]


def test_no_letter_is_lost_in_any_jumble_of_markup(idle_page):
    marks = ["\n", "\n\n", " ", "    ", "- ", "1. ", "> ", "# ", "|-|-|\n", "|a|b|\n", "```", "~~~"]
    marks += ["**", "\\[", "$$", "![", "](x)", "]: ", *"`*|[]():\\", *string.ascii_uppercase[:12]]
    chance = random.Random(0)
    texts = ["".join(chance.choices(marks, k=20)) for _ in range(2000)]
    for text, shown in zip(texts, idle_page.evaluate(ALL_TEXT, texts), strict=True):
        assert re.findall("[A-Za-z]", shown) == re.findall("[A-Za-z]", text), text


def test_links_and_images_become_safe_links(render):
    url = "https://example.com/a_b%20c"
    links = render(f"[one]({url}), **{url}**，![two]({url}) []({url})")["links"]
    labels = "one", url, "Image: two", url
    assert links == [[label, url, "noopener noreferrer"] for label in labels]


def test_code_and_replies_are_copied(profile, open_tab, engine):
    profile.grant_permissions(["clipboard-read", "clipboard-write"])
    engine.reply = "- Run:\n  ```py\n  if x:\n      y()\n  ```"
    tab = open_tab()
    tab.ask("One")
    tab.page.evaluate("window.clipboard = navigator.clipboard")
    for name, text in ("Copy code", "if x:\n    y()"), ("Copy reply", engine.reply):
        tab.button(name).click()
        expect(tab.button(name)).to_have_text("Copied")
        assert tab.page.evaluate("clipboard.readText()") == text
        # A page that comes over plain HTTP from another machine has none.
        tab.page.evaluate("delete Navigator.prototype.clipboard")


def test_a_selection_survives_streaming(open_tab, engine):
    engine.stall, engine.reply = True, "Some plain and **bold words"
    tab = open_tab()
    tab.send("One")
    expect(tab.replies).to_have_text(engine.reply)
    tab.replies.evaluate(SELECT, "bold words")
    for more, shown in (" grow", "**bold words grow"), ("**\n\nEnd", "and bold words growEnd"):
        tab.go_on(more)
        expect(tab.replies).to_contain_text(shown)
        assert tab.page.evaluate("String(getSelection())") == "bold words"


def test_a_long_reply_is_added_to_and_lets_the_reader_scroll(open_tab, engine, monkeypatch):
    monkeypatch.setattr(engine, "max_model_len", 40_000)
    section = "## Part\n\nSome **bold** text and `code`.\n\n- one\n- two\n\n```py\nx = 1\n```\n\n"
    engine.stall, engine.reply = True, section * (30_000 // len(section)) + "Last"
    tab = open_tab()
    main = tab.page.locator("main")
    tab.send("One")
    last = tab.replies.locator("> :last-child")
    expect(last).to_have_text("Last")
    assert main.evaluate(BELOW) < 2
    tab.replies.evaluate(COUNT_REMOVALS)
    main.evaluate("(main) => new Promise((r) => { main.onscrollend = r; main.scrollTop -= 10 })")
    top = main.evaluate("(main) => main.scrollTop")
    tab.go_on(" words\n\nand more")
    expect(last).to_have_text("and more")
    assert main.evaluate("(main) => [main.scrollTop, removed]") == [top, 0]
