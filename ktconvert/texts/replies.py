"""Text as a model's own reply, for models that predict nothing else well."""

from collections.abc import Sequence

from ktformats.errors import InputError
from ktrt.chat import ChatTemplate, ControlTokens
from ktrt.chat.turns import Message

REQUEST = [
    {"role": "user", "content": "Write some prose or code, on any subject, in any language."}
]


def reply_prompt(
    template: ChatTemplate, control: ControlTokens, messages: Sequence[Message]
) -> list[int] | None:
    """Gives the tokens before an answer that has no reasoning, unless the template refuses."""
    try:
        text = template.render(messages, (), {"enable_thinking": False}, True, control.escaper())
    except InputError:
        return None
    text = template.dialect.without_reasoning(text) + template.dialect.answer_start
    return control.tokenizer_for(text).encode(text, add_special_tokens=False)
