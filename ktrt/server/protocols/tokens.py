"""vLLM's and llama.cpp's `/tokenize` and `/detokenize`, and llama.cpp's `/apply-template`."""

from functools import cache, partial
from typing import Any

from ktformats.errors import InputError
from ktrt.chat import Tokenizer
from ktrt.chat.escaping import unescaped
from ktrt.chat.messages import ChatMessages
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.parameters import Query
from ktrt.server.protocols.chat_input import ChatInput
from ktrt.server.protocols.token_text import decode, token_bytes, token_name
from ktrt.validation import aliased


class TokenizeParameters(Query, ChatInput):
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = aliased("add_special_tokens", "add_special")
    parse_special: bool = True
    return_token_strs: bool = False
    with_pieces: bool = False

    def answer(self, pipeline: Pipeline) -> dict[str, Any]:
        tokens: Any = self._prompt(pipeline).token_ids
        names = None
        if self.return_token_strs:
            names = list(map(cache(partial(token_name, pipeline.tokenizer)), tokens))
        if self.with_pieces:
            tokens = list(map(cache(partial(_piece, pipeline.tokenizer)), tokens))
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": pipeline.engine.max_model_len,
            "token_strs": names,
        }

    def _prompt(self, pipeline: Pipeline) -> Prompt:
        if [self.prompt, self.content, self.messages].count(None) != 2:
            raise InputError("Give one of prompt, content and messages.", "prompt")
        special = self.add_special_tokens
        special = self.prompt is not None if special is None else special
        if self.messages:
            return pipeline.chat_prompt(self.conversation(pipeline), special, any_length=True)
        text = self.prompt or self.content or ""
        if self.parse_special:
            return pipeline.text_prompt(text, special, any_length=True)
        return pipeline.literal_prompt(text, special)


class DetokenizeParameters(Query):
    tokens: list[int]

    def answer(self, pipeline: Pipeline) -> dict[str, Any]:
        pipeline.require_known(self.tokens, "tokens")
        text = decode(pipeline.tokenizer, self.tokens, "tokens")
        return {"prompt": text, "content": text}


class TemplateParameters(Query, ChatInput):
    messages: ChatMessages

    def answer(self, pipeline: Pipeline) -> dict[str, Any]:
        prompt = pipeline.chat_prompt(self.conversation(pipeline), any_length=True)
        return {"prompt": unescaped(prompt.text)}


def _piece(tokenizer: Tokenizer, token_id: int) -> dict[str, Any]:
    data = token_bytes(tokenizer, token_id)
    try:
        return {"id": token_id, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token_id, "piece": list(data)}
