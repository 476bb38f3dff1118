"""Stop strings, against a search of the whole text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ktrt.chat.stops import StopStrings


def before_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return None


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    pieces=st.lists(st.text("ab🙂", max_size=4), max_size=8),
    stops=st.lists(st.text("ab🙂", min_size=1, max_size=4), max_size=3),
)
def test_the_result_does_not_depend_on_the_cuts(pieces, stops):
    matcher = StopStrings(stops)
    shown = "".join(matcher.push(piece) for piece in pieces if not matcher.matched)
    text = "".join(pieces)
    expected = before_first_stop(text, stops)
    assert (matcher.matched is None) == (expected is None)
    assert expected is None or (matcher.matched in stops and expected + matcher.matched in text)
    assert shown + matcher.flush() == (text if expected is None else expected)


def test_text_is_held_only_while_it_may_match():
    matcher = StopStrings("END")
    assert [matcher.push(p) for p in ["an E", "N", "TRY E", "ND!"]] == ["an ", "", "ENTRY ", ""]


def test_an_empty_stop_is_no_stop():
    assert StopStrings([""]).push("text") == "text"
