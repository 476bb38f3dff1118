"""vLLM's `/tokenize` and `/detokenize`."""

from functools import cache, partial
from typing import Any

from ktformats.errors import InputError
from ktrt.api.pipeline import Pipeline
from ktrt.server.apis.chat import ChatInput
from ktrt.server.apis.spelling import decode, token_name
from ktrt.server.parameters import Parameters


class TokenizeParameters(Parameters, ChatInput):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def answer(self, pipeline: Pipeline) -> dict[str, Any]:
        if (self.prompt is None) == (self.messages is None):
            raise InputError("Give either prompt or messages.", "prompt")
        if self.prompt is not None:
            special = self.add_special_tokens is not False
            prompt = pipeline.text_prompt(self.prompt, special, any_length=True)
        else:
            special = bool(self.add_special_tokens)
            prompt = pipeline.chat_prompt(self.conversation(), special, any_length=True)
        tokens = prompt.token_ids
        names = None
        if self.return_token_strs:
            names = list(map(cache(partial(token_name, pipeline.tokenizer)), tokens))
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": pipeline.engine.max_model_len,
            "token_strs": names,
        }


class DetokenizeParameters(Parameters):
    tokens: list[int]

    def answer(self, pipeline: Pipeline) -> dict[str, Any]:
        pipeline.require_known(self.tokens, "tokens")
        return {"prompt": decode(pipeline.tokenizer, self.tokens, "tokens")}
