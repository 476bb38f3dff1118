"""From prompts and conversations to generations in the engine."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from ktformats.errors import InputError
from ktrt.cancellation import check_cancelled
from ktrt.chat import ChatTemplate, Detokenizer, Part, Tokenizer, message_boundaries
from ktrt.chat.breakers import SequenceBreakers
from ktrt.chat.constraints import GrammarConstraint
from ktrt.chat.detokenizer import SPECIAL_TOKENS
from ktrt.chat.grammar import Grammars
from ktrt.chat.syntax import THINK_OPEN
from ktrt.engine.engine import Engine
from ktrt.engine.request import Event, Request, Sampling
from ktrt.inference.budget import ReasoningBudget
from ktrt.inference.generation import Generation
from ktrt.inference.lengths import require_tokens
from ktrt.inference.options import ChatDefaults, Conversation, Options, ToolUse
from ktrt.inference.prompts import Prompt, PromptBuilder, offered_tools


class Pipeline(PromptBuilder):
    """Builds prompts and generations for the engine, which may be slow."""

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
        self.sampling = sampling  # For what a request leaves out.
        self.chat_defaults = ChatDefaults()
        if template:
            stop_tokens = template.dialect.stop_tokens(tokenizer, stop_tokens)
        self._stop_tokens = stop_tokens
        self._grammars = Grammars(tokenizer, engine.runner.vocab_size, stop_tokens)
        self._breakers = SequenceBreakers(tokenizer, engine.runner.vocab_size)

    def prepare(
        self, prompts: Sequence[Prompt], options: Options, on_event: Callable[[int, Event], None]
    ) -> list[Generation]:
        """Makes `options.n` generations for each prompt. `on_event` is told one's index."""
        self.require_known(options.stop_token_ids, "stop_token_ids")
        own_stops = frozenset() if options.ignore_eos else self._stop_tokens
        params = options.params(self.sampling)
        breakers = self._breakers.tokens(params.dry_sequence_breakers) if params.uses_dry else {}
        generations: list[Generation] = []
        for prompt in prompts:
            # What is slow is done once for all of a prompt's choices.
            grammar = self._grammar(prompt, options)
            is_chat = prompt.conversation is not None
            boundaries = message_boundaries(self.tokenizer, prompt.token_ids) if is_chat else ()
            stop_tokens = own_stops.union(options.stop_token_ids, prompt.stop_tokens)
            for index in range(options.n):
                check_cancelled()
                request = Request(
                    prompt.token_ids,
                    partial(on_event, len(generations)),
                    max_tokens=options.token_limit(self.require_room(prompt)),
                    sampling=options.params(self.sampling, index),
                    dry_breakers=breakers,
                    stop_tokens=stop_tokens,
                    constraint=grammar and grammar.copy(),
                    logprobs=options.logprobs,
                    score_prompt=options.echo and options.logprobs is not None,
                    boundaries=boundaries,
                    images=prompt.images,
                )
                generations.append(self._generation(request, prompt, options))
        return generations

    def stream(self, prompt: Prompt, options: Options) -> Generator[list[Part], None, None]:
        """Submits at the first `next`, which yields nothing. Closing it cancels the request."""
        self.require_room(prompt)
        events: SimpleQueue[Event] = SimpleQueue()
        [generation] = self.prepare([prompt], options, lambda _, event: events.put(event))
        for file in prompt.files:
            file.check()
        try:
            self.engine.submit(generation.request)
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

    def _generation(self, request: Request, prompt: Prompt, options: Options) -> Generation:
        conversation = prompt.conversation
        continues = conversation is None or conversation.ending == "open"
        shown = SPECIAL_TOKENS if options.show_special_tokens else frozenset()
        new_detokenizer = partial(Detokenizer, self.tokenizer, request.prompt if continues else ())
        if conversation is None:
            return Generation(request, new_detokenizer(shown), options)
        dialect = self._chat_template().dialect
        if not conversation.separated:
            if dialect.tags.open == THINK_OPEN:
                return Generation(request, new_detokenizer(shown), options)
            # Without its special tokens, other markup would run into the text.
            conversation = replace(conversation, reasoning_format="content")
        tools = offered_tools(conversation.tool_use)
        if _holds_every_call(conversation, options):
            # The parser must not take a value's text for a slip.
            tools = [replace(tool, strict=True) for tool in tools]
        new_parser = partial(dialect.parser, prompt.text, tools, bool(tools))
        if dialect.reasons and conversation.reasoning_budget:
            closing, reopening = (self.tokenizer.encode(text, False) for text in dialect.cut_short)
            request.constraint = ReasoningBudget(
                conversation.reasoning_budget,
                dialect.tags.close,
                closing,
                reopening[:1],
                new_detokenizer(dialect.markers),
                new_parser(),
                request.constraint,
            )
        return Generation(
            request,
            new_detokenizer(shown if options.show_special_tokens else dialect.markers),
            options,
            new_parser(),
            single_call=not conversation.tool_use.parallel,
            reasoning_format=conversation.reasoning_format,
        )

    def _grammar(self, prompt: Prompt, options: Options) -> GrammarConstraint | None:
        if not needs_grammar(prompt, options):
            return None
        conversation, form = prompt.conversation, options.format
        use = conversation.tool_use if conversation else ToolUse()
        dialect = self._chat_template().dialect if conversation else None
        tools = [tool for tool in offered_tools(use) if use.only is None or tool.name in use.only]
        forced = use.choice == "required"
        if forced and not tools:
            raise InputError("tool_choice asks for a tool that is not in tools.", "tool_choice")
        if options.ignore_eos:
            raise InputError(
                "A reply with a schema, a grammar or a forced call has to end. Remove ignore_eos.",
                "ignore_eos",
            )
        if conversation and conversation.ending == "open":
            raise InputError(
                "A message that is already begun cannot be held to a schema, a grammar or a "
                "forced call.",
                "messages",
            )
        if form and form.kind != "json_schema":
            if tools:
                raise InputError(f"{form.field} leaves no room for calls. Send no tools.", "tools")
            return self._grammars.from_source(
                dialect, prompt.text, form.kind, form.source, form.field
            )
        return self._grammars.constraint(
            dialect,
            prompt.text,
            schema=form.source if form else None,
            tools=tools,
            forced=forced,
            single=not use.parallel,
        )


def needs_grammar(prompt: Prompt, options: Options) -> bool:
    if (conversation := prompt.conversation) is None:
        return options.format is not None
    strict = any(tool.strict for tool in offered_tools(conversation.tool_use))
    return strict or _holds_every_call(conversation, options)


def _holds_every_call(conversation: Conversation, options: Options) -> bool:
    use = conversation.tool_use
    return options.format is not None or use.choice == "required" or use.only is not None
