"""The calibration text is the same on any day, so a conversion resumes after midnight."""

from ktconvert import texts
from ktconvert.sources import open_source


def test_a_template_gets_a_fixed_date(source, tmp_path):
    (source / "chat_template.jinja").write_text("{{ strftime_now('%F %T.%f') }}")
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "Hi"}]}'
    )
    assert list(texts.documents(chats, open_source(str(source)))) == [
        ("2026-12-29 00:00:00.000000", True)
    ]
