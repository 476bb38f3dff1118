"""From prompts and conversations to generations in the engine."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ktformats.errors import CheckError, InputError
from ktrt.api.budget import ReasoningBudget
from ktrt.api.generation import Generation
from ktrt.api.lengths import require_tokens
from ktrt.api.options import Conversation, Options
from ktrt.api.prompts import Prompt, PromptBuilder, offered_tools
from ktrt.cancellation import check_cancelled
from ktrt.chat import (
    ChatTemplate,
    Detokenizer,
    Part,
    Tokenizer,
    message_boundaries,
)
from ktrt.chat.grammar import GrammarConstraint, Grammars
from ktrt.chat.syntax import THINK_CLOSE
from ktrt.engine.request import Event, Request, Sampling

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

    def chat_prompt(
        self, conversation: Conversation, add_special_tokens: bool = False, any_length: bool = False
    ) -> Prompt:
        """A template takes seconds over a flood of messages, and each takes at least a token."""
        if isinstance(conversation.messages, list) and not any_length:
            most = self.engine.max_model_len - 1
            require_tokens(len(conversation.messages), most, ", at one for each message")
        return super().chat_prompt(conversation, add_special_tokens, any_length)

    def prepare(
        self, prompts: Sequence[Prompt], options: Options, on_event: Callable[[int, Event], None]
    ) -> list[Generation]:
        """`options.n` for each prompt in turn. `on_event` is told a generation's place."""
        self.require_known(options.stop_token_ids, "stop_token_ids")
        silent = options.echo and options.max_tokens == 0
        own_stops = frozenset() if options.ignore_eos else self._stop_tokens
        stop_tokens = own_stops.union(options.stop_token_ids)
        generations: list[Generation] = []
        for prompt in prompts:
            # What is slow is done once for all of a prompt's choices.
            grammar = self._grammar(prompt, options)
            is_chat = prompt.conversation is not None
            boundaries = message_boundaries(self.tokenizer, prompt.token_ids) if is_chat else ()
            for draw in range(options.n):
                check_cancelled()
                request = Request(
                    prompt.token_ids,
                    partial(on_event, len(generations)),
                    max_tokens=1 if silent else options.max_tokens,
                    sampling=options.sampling(self._sampling, draw),
                    stop_tokens=stop_tokens,
                    constraint=grammar and grammar.copy(),
                    logprobs=options.logprobs,
                    score_prompt=options.echo and options.logprobs is not None,
                    boundaries=boundaries,
                    images=prompt.images,
                )
                generations.append(self._generation(request, prompt, options, silent))
        return generations

    def submit(self, generations: Sequence[Generation]) -> None:
        if not self.engine.alive:
            raise CheckError(self.engine.damage or "The engine has stopped. Load the model again.")
        self.engine.submit(*(generation.request for generation in generations))

    def stream(self, prompt: Prompt, options: Options) -> Generator[list[Part], None, None]:
        """Submits at the first `next`, which yields nothing. Closing it cancels the request."""
        self.require_room(prompt)
        events: SimpleQueue[Event] = SimpleQueue()
        [generation] = self.prepare([prompt], options, lambda _, event: events.put(event))
        for file in prompt.files:
            file.check()
        try:
            self.submit([generation])
            yield []
            while generation.finish_reason is None:
                yield generation.read(events.get())
        finally:
            generation.request.cancel()

    def require_room(self, prompt: Prompt) -> int:
        """Returns how many tokens the prompt leaves for a reply."""
        require_tokens(len(prompt.token_ids), self.engine.max_model_len - 1)
        return self.engine.max_model_len - len(prompt.token_ids)

    def require_known(self, token_ids: Sequence[int], field: str) -> None:
        size = self.engine.runner.vocab_size
        if not all(0 <= token < size for token in token_ids):
            raise InputError(f"{field} must hold token ids from 0 to {size - 1}.", field)

    def _generation(
        self, request: Request, prompt: Prompt, options: Options, silent: bool
    ) -> Generation:
        if prompt.conversation is not None:
            return self._chat_generation(request, prompt.text, prompt.conversation, options)
        detokenizer = Detokenizer(self.tokenizer, prompt.token_ids)
        return Generation(request, detokenizer, request.sampling.stop, silent=silent)

    def _chat_generation(
        self, request: Request, text: str, conversation: Conversation, options: Options
    ) -> Generation:
        context = request.prompt if conversation.ending == "open" else ()
        if not conversation.separated:
            return Generation(request, Detokenizer(self.tokenizer, context), request.sampling.stop)
        dialect = self._chat_template().dialect
        tools = offered_tools(conversation.tool_use)
        if conversation.tool_use.choice == "required" or conversation.schema is not None:
            # The grammar holds every call, so the reader must not take a value's text for a slip.
            tools = [replace(tool, strict=True) for tool in tools]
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
            request.sampling.stop,
            new_reader(),
            single_call=not conversation.tool_use.parallel,
        )

    def _grammar(self, prompt: Prompt, options: Options) -> GrammarConstraint | None:
        conversation = prompt.conversation
        if conversation is None or not needs_grammar(conversation):
            return None
        use = conversation.tool_use
        tools = [tool for tool in offered_tools(use) if use.only in (None, tool.name)]
        forced = use.choice == "required"
        if forced and not tools:
            raise InputError("tool_choice asks for a tool that is not in tools.", "tool_choice")
        if options.ignore_eos:
            raise InputError(
                "A reply with a schema or a forced call has to end. Remove ignore_eos.",
                "ignore_eos",
            )
        if conversation.ending == "open":
            raise InputError(
                "A message that is already begun cannot be held to a schema or a forced call.",
                "messages",
            )
        return self._grammars.constraint(
            self._chat_template().dialect,
            prompt.text,
            schema=conversation.schema,
            tools=tools,
            forced=forced,
            single=not use.parallel or use.only is not None,
        )


def needs_grammar(conversation: Conversation) -> bool:
    use = conversation.tool_use
    strict = any(tool.strict for tool in offered_tools(use))
    return conversation.schema is not None or use.choice == "required" or strict
