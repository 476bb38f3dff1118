"""Levels of reasoning, and DeepSeek-V4's template against llama.cpp's copies of its format."""

import pytest

from chat.real_templates import QUESTION, TOOLS, calls_for, conversation, source, template
from ktrt.chat import ChatTemplate
from ktrt.chat.messages import normalize_messages

LEVELS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
HABITS = {
    # As Qwen3.8's.
    "{% set e = reasoning_effort | default('xhigh') %}{% if e not in ('xhigh', 'medium', 'low') %}"
    "{{ raise_exception('Unexpected') }}{% endif %}{{ e }}": "low low low medium xhigh xhigh xhigh",
    # As GLM-5.3's.
    "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}": (
        "low low low high high max max"
    ),
    # As DeepSeek-V4's, whose lowest level has no name.
    "{{ reasoning_effort if reasoning_effort in ['high','max'] else '-' }}": "- - - - high max max",
    "{{ reasoning_effort | default('medium') }}": " ".join(LEVELS),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_level_goes_to_the_nearest_that_the_template_knows(habit):
    chat = ChatTemplate(habit, {})
    found = [chat.render([QUESTION], (), {"reasoning_effort": level}) for level in LEVELS]
    assert found == HABITS[habit].split()


def test_a_template_with_no_switch_gets_its_lowest_level():
    for variables, level in (
        ({}, "medium"),
        ({"thinking": False}, "low"),
        ({"reasoning_effort": "max"}, "high"),
    ):
        prompt = template("openai-gpt-oss-120b").render([QUESTION], (), variables)
        assert f"\nReasoning: {level}\n" in prompt


@pytest.mark.parametrize("release", ["V4", "V4-Flash-0731"])
def test_deepseek_v4_matches_llama_cpps_template(release):
    special = {"bos_token": "<｜begin▁of▁sentence｜>"}
    theirs = ChatTemplate(source(f"deepseek-ai-DeepSeek-{release}"), special)
    assert theirs.dialect.name == "deepseek-v4"
    start = [{"role": "system", "content": "Be brief."}, QUESTION]
    answer = {"role": "assistant", "content": "Done.", "reasoning_content": "So."}
    rounds = [*start, *conversation(calls_for(release), "Saving."), QUESTION, answer, QUESTION]
    for messages, tools in (rounds, TOOLS), ([*start, answer, QUESTION], ()), ([QUESTION], ()):
        for variables in {}, *({"thinking": True, "reasoning_effort": e} for e in LEVELS[2::2]):
            given = normalize_messages(messages), tools, variables | {"preview": release == "V4"}
            assert template("our-deepseek-v4").render(*given) == theirs.render(*given)
