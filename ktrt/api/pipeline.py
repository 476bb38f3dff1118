"""From prompts and conversations to generations in the engine."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ktformats.errors import CheckError, InputError
from ktrt.api.budget import ReasoningBudget
from ktrt.api.generation import Generation
from ktrt.api.options import Conversation, Options
from ktrt.api.prompts import Prompt, PromptBuilder, offered_tools
from ktrt.chat import (
    ChatTemplate,
    Detokenizer,
    Part,
    Tokenizer,
    message_boundaries,
)
from ktrt.chat.grammar import Grammars
from ktrt.chat.syntax import THINK_CLOSE
from ktrt.engine.request import Constraint, Event, Request, Sampling

if TYPE_CHECKING:
    from ktrt.engine.engine import Engine


class Pipeline(PromptBuilder):
    """Builds prompts and generations, which may be slow, and submits them, which is quick."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        sampling: Sampling,
        stop_tokens: frozenset[int],
    ) -> None:
        super().__init__(tokenizer, template, engine.image_format, engine.max_model_len)
        self.engine = engine
        self._sampling = sampling
        self._stop_tokens = stop_tokens
        self._grammars = Grammars(tokenizer, engine.runner.vocab_size, stop_tokens)

    def prepare(
        self, prompts: Sequence[Prompt], options: Options, on_event: Callable[[int, Event], None]
    ) -> list[Generation]:
        """`options.n` for each prompt in turn. `on_event` is told a generation's place."""
        self.require_known(options.stop_token_ids, "stop_token_ids")
        return [
            self._generation(prompt, options, draw, partial(on_event, place * options.n + draw))
            for place, prompt in enumerate(prompts)
            for draw in range(options.n)
        ]

    def submit(self, generations: Sequence[Generation]) -> None:
        if not self.engine.alive:
            raise CheckError("The engine has stopped. Load the model again.")
        self.engine.submit(*(generation.request for generation in generations))

    def stream(self, prompt: Prompt, options: Options) -> Generator[list[Part], None, None]:
        """Submits at the first `next`, which yields nothing. Closing it cancels the request."""
        events: SimpleQueue[Event] = SimpleQueue()
        [generation] = self.prepare([prompt], options, lambda _, event: events.put(event))
        if len(prompt.token_ids) < self.engine.max_model_len:  # Otherwise the engine refuses it.
            for file in prompt.files:
                file.check()
        try:
            self.submit([generation])
            yield []
            while generation.finish_reason is None:
                yield generation.read(events.get())
        finally:
            generation.request.cancel()

    def require_known(self, token_ids: Sequence[int], field: str) -> None:
        size = self.engine.runner.vocab_size
        if not all(0 <= token < size for token in token_ids):
            raise InputError(f"{field} must hold token ids from 0 to {size - 1}.", field)

    def _generation(
        self, prompt: Prompt, options: Options, draw: int, on_event: Callable[[Event], None]
    ) -> Generation:
        silent = options.echo and options.max_tokens == 0
        stop_tokens = frozenset() if options.ignore_eos else self._stop_tokens
        request = Request(
            prompt.token_ids,
            on_event,
            max_tokens=1 if silent else options.max_tokens,
            sampling=options.sampling(self._sampling, draw),
            stop_tokens=stop_tokens.union(options.stop_token_ids),
            logprobs=options.logprobs,
            score_prompt=options.echo and options.logprobs is not None,
            images=prompt.images,
        )
        if prompt.conversation is not None:
            return self._chat_generation(request, prompt.text, prompt.conversation, options)
        detokenizer = Detokenizer(self.tokenizer, prompt.token_ids)
        return Generation(request, detokenizer, options.stop, silent=silent)

    def _chat_generation(
        self, request: Request, text: str, conversation: Conversation, options: Options
    ) -> Generation:
        request.boundaries = message_boundaries(self.tokenizer, request.prompt)
        request.constraint = self._constraint(conversation, text)
        if request.constraint and options.ignore_eos:
            raise InputError(
                "A reply with a schema or a forced call has to end. Remove ignore_eos.",
                "ignore_eos",
            )
        context = request.prompt if conversation.ending == "open" else ()
        if not conversation.separated:
            return Generation(request, Detokenizer(self.tokenizer, context), options.stop)
        dialect = self._chat_template().dialect
        tools = offered_tools(conversation.tool_use)
        new_detokenizer = partial(Detokenizer, self.tokenizer, context, dialect.markers)
        new_reader = partial(dialect.reader, text, tools, bool(tools))
        if dialect.reasons and conversation.reasoning_budget:
            request.constraint = ReasoningBudget(
                conversation.reasoning_budget,
                self.tokenizer.encode(THINK_CLOSE, add_special_tokens=False),
                new_detokenizer(),
                new_reader(),
                request.constraint,
            )
        return Generation(
            request,
            new_detokenizer(),
            options.stop,
            new_reader(),
            single_call=not conversation.tool_use.parallel,
        )

    def _constraint(self, conversation: Conversation, prompt: str) -> Constraint | None:
        use = conversation.tool_use
        tools = [tool for tool in offered_tools(use) if use.only in (None, tool.name)]
        forced = use.choice == "required"
        if forced and not tools:
            raise InputError("tool_choice asks for a tool that is not in tools.", "tool_choice")
        if conversation.schema is None and not forced and not any(tool.strict for tool in tools):
            return None
        if conversation.ending == "open":
            raise InputError(
                "A message that is already begun cannot be held to a schema or a forced call.",
                "messages",
            )
        return self._grammars.constraint(
            self._chat_template().dialect,
            prompt,
            schema=conversation.schema,
            tools=tools,
            forced=forced,
            single=not use.parallel or use.only is not None,
        )
