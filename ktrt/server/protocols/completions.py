"""OpenAI's text completions."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from ktformats.errors import InputError
from ktrt.chat import Content, Detokenizer, Part, Tokenizer
from ktrt.chat.detokenizer import SPECIAL_TOKENS
from ktrt.chat.infill import Infill
from ktrt.engine.request import Logprob, Request, Token
from ktrt.inference.lengths import MAX_CHARACTERS
from ktrt.inference.options import Options
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.parameters import Texts, as_batch
from ktrt.server.protocols.choices import MAX_CHOICES, ChoiceParameters, ChoiceReply, TopLogprobs
from ktrt.server.protocols.token_text import decode, finite, token_name
from ktrt.server.reply import Reply, ReplyContext, text_event
from ktrt.validation import Tagged

MAX_ECHOED_LOGPROBS = 2**21  # Each takes a few hundred bytes until the reply is sent.
_USUAL_MAX_TOKENS = 16


class CompletionParameters(ChoiceParameters):
    prompt: Texts
    suffix: str = ""
    add_special_tokens: bool = True
    echo: bool = False
    # Clients that also speak chat send false here, where a count belongs.
    logprobs: Annotated[TopLogprobs | Literal[False] | None, Tagged] = None

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        batch = self.batch()
        if len(batch) * self.n > MAX_CHOICES:
            raise InputError(f"n times the count of prompts must be at most {MAX_CHOICES}.", "n")
        prompts = []
        for given in batch:
            prompts.append(self._prompt(pipeline, given))
            pipeline.require_room(prompts[-1])
        if self.echo and (top := self._top()) is not None:
            count = sum(len(prompt.token_ids) for prompt in prompts) * self.n * (top + 1)
            if count > MAX_ECHOED_LOGPROBS:
                raise InputError(
                    f"This echo has {count} logprobs, and the limit is {MAX_ECHOED_LOGPROBS}. "
                    "Send fewer prompts at once.",
                    "logprobs",
                )
        return prompts

    def batch(self) -> list[str | list[int]]:
        return as_batch(self.prompt, "prompt", MAX_CHOICES)

    def echoes(self, tokenizer: Tokenizer) -> list[str]:
        texts, size = [], 0
        for given in self.batch():
            texts.append(given if isinstance(given, str) else decode(tokenizer, given, "prompt"))
            if (size := size + len(texts[-1]) * self.n) > MAX_CHARACTERS:
                raise InputError(
                    f"This echo has over {MAX_CHARACTERS:,} characters. Ask for fewer choices.",
                    "echo",
                )
        return texts

    def options(self, pipeline: Pipeline) -> Options:
        return self._options(
            pipeline, _USUAL_MAX_TOKENS, self.echo, n=self.n, logprobs=self._top(), echo=self.echo
        )

    def reply(self, context: ReplyContext) -> Reply:
        return _CompletionReply(context, self)

    def _prompt(self, pipeline: Pipeline, given: str | list[int]) -> Prompt:
        if not self.suffix:
            return pipeline.text_prompt(given, self.add_special_tokens)
        if self.echo or not isinstance(given, str):
            raise InputError("suffix needs a prompt that is text, and no echo.", "suffix")
        return pipeline.infill_prompt(Infill(given, self.suffix), "suffix")

    def _top(self) -> int | None:
        if self.logprobs is None or self.logprobs is False:
            return self.n_probs or None
        return self.logprobs


class _Scores:
    """One choice's `logprobs`, in as many parts as a stream needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, shown=SPECIAL_TOKENS)
        self._offset = 0

    def of_prompt(self, request: Request) -> dict[str, list[Any]]:
        logprobs = [None, *request.prompt_logprobs]
        return self._table(list(zip(request.prompt, logprobs, strict=True)))

    def of_reply(self, tokens: Sequence[Token]) -> dict[str, list[Any]]:
        """Includes the stop token, since lm-evaluation-harness always drops the last entry."""
        return self._table([(token.id, token.logprob) for token in tokens])

    def _table(self, rows: list[tuple[int, Logprob | None]]) -> dict[str, list[Any]]:
        offsets = []
        for token, _ in rows:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(token))
        return {
            "tokens": [token_name(self._tokenizer, token) for token, _ in rows],
            "text_offset": offsets,
            "token_logprobs": [logprob and finite(logprob.value) for _, logprob in rows],
            "top_logprobs": [
                logprob and self._top_logprobs(token, logprob) for token, logprob in rows
            ],
        }

    def _top_logprobs(self, chosen: int, logprob: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in (*logprob.top, (chosen, logprob.value)):
            top.setdefault(token_name(self._tokenizer, token), finite(value))
        return top


class _CompletionReply(ChoiceReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, context: ReplyContext, parameters: CompletionParameters) -> None:
        super().__init__(context, parameters)
        indexes = range(len(self.generations))
        self._text = [text_event(partial(self._text_chunk, index)) for index in indexes]
        self._scores = [_Scores(self._tokenizer) for _ in indexes]
        self._unsent_echoes: dict[int, str] = {}
        if parameters.echo:
            texts = parameters.echoes(self._tokenizer)
            self._unsent_echoes = {index: texts[index // self._n] for index in indexes}

    def heartbeat(self) -> str:
        """A load generator would take an empty chunk for the first token."""
        return self._empty_chunk(text="") if self.reports_progress else super().heartbeat()

    def step(self, index: int, parts: list[Part]) -> str:
        generation = self.generations[index]
        text = "".join([part.text for part in parts if isinstance(part, Content)])
        if self._scored or self._always_timed or index in self._unsent_echoes:
            events = self._chunk(index, **self._members(index, text, generation.tokens[-1:]))
        else:
            events = self._text[index](text) if text else ""
        if generation.finish_reason:
            events += self._chunk(index, text="", finish_reason=generation.finish_reason)
        return events

    def _text_chunk(self, index: int, text: str) -> str:
        return self._chunk(index, text=text)

    def _choice(self, index: int) -> dict[str, Any]:
        text = "".join(block.text for block in self._blocks_by_choice[index])
        return self._members(index, text, self.generations[index].tokens)

    def _members(self, index: int, text: str, tokens: Sequence[Token]) -> dict[str, Any]:
        echo = self._unsent_echoes.pop(index, None)
        logprobs = None
        if self._scored:
            scores, request = self._scores[index], self.generations[index].request
            before = {} if echo is None else scores.of_prompt(request)
            after = scores.of_reply(tokens)
            logprobs = {name: before.get(name, []) + after[name] for name in after}
        return {"text": (echo or "") + text, "logprobs": logprobs}
