"""llama.cpp's own routes: `/completion`, `/infill` and `/props`."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import Field

from ktrt.chat import Content, Part
from ktrt.chat.infill import Infill
from ktrt.engine.request import Sampling, Token
from ktrt.inference.generation import Generation
from ktrt.inference.options import Options
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.parameters import Texts, as_batch
from ktrt.server.protocols.choices import MAX_CHOICES, ChoiceParameters
from ktrt.server.protocols.sampler_order import LLAMA_CPP_ORDER, Samplers
from ktrt.server.protocols.token_text import scored_token
from ktrt.server.reply import Reply, ReplyContext, data_event
from ktrt.server.timings import Timings
from ktrt.validation import RequestModel

_RANDOM_SEED = 2**32 - 1
_SETTINGS = """
    temperature dynatemp_range dynatemp_exponent top_k top_p min_p typical_p top_n_sigma min_keep
    xtc_probability xtc_threshold mirostat mirostat_tau mirostat_eta presence_penalty
    frequency_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers
"""


class _NativeParameters(ChoiceParameters):
    samplers: Samplers = Field(default=LLAMA_CPP_ORDER)
    return_tokens: bool = False
    response_fields: list[str] = Field(default_factory=list, max_length=256)

    def options(self, pipeline: Pipeline) -> Options:
        return self._options(pipeline, may_be_empty=True, n=self.n, logprobs=self.n_probs or None)

    def reply(self, context: ReplyContext) -> Reply:
        return _NativeReply(context, self)

    def _sampling(self, defaults: Sampling) -> dict[str, Any]:
        return super()._sampling(defaults) | ({"seed": None} if self.seed == _RANDOM_SEED else {})


class NativeCompletionParameters(_NativeParameters):
    prompt: Texts

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        given = self.prompt
        if isinstance(given, list) and {type(piece) for piece in given} == {int, str}:
            return [_mixed_prompt(pipeline, given)]
        prompts = []
        for each in as_batch(given, "prompt", MAX_CHOICES // self.n):
            prompts.append(pipeline.text_prompt(each))
            pipeline.require_room(prompts[-1])
        return prompts


class _Extra(RequestModel):
    advisory = "time"

    filename: str = "tmp"
    text: str


class InfillParameters(_NativeParameters):
    prompt_field = "input_prefix"

    input_prefix: str
    input_suffix: str
    input_extra: list[_Extra] = Field(default_factory=list)
    prompt: str = Field(default="", description="Goes on from input_prefix")

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        files = [(extra.filename, extra.text) for extra in self.input_extra]
        infill = Infill(self.input_prefix + self.prompt, self.input_suffix, files)
        room = max(1, self.n_predict or self.max_tokens or 0)
        return [pipeline.infill_prompt(infill, "/infill", room)]


class _NativeReply(Reply):
    def __init__(self, context: ReplyContext, parameters: _NativeParameters) -> None:
        super().__init__(context)
        self.reports_progress = parameters.return_progress
        self._context, self._asked = context, parameters

    def whole(self) -> Any:
        results = []
        for index, generation in enumerate(self.generations):
            text = "".join(block.text for block in self._blocks_by_choice[index])
            piece = self._piece(index, text, generation.tokens, self._asked.return_tokens)
            results.append(self._chosen(piece | self._ending(index)))
        return results if len(results) > 1 else results[0]

    def heartbeat(self) -> str:
        if not self.reports_progress:
            return super().heartbeat()
        return data_event(self._piece(0, "", ()) | {"prompt_progress": self.timings().progress()})

    def step(self, index: int, parts: list[Part]) -> str:
        generation = self.generations[index]
        text = "".join(part.text for part in parts if isinstance(part, Content))
        piece = self._piece(index, text, generation.tokens[-1:])
        if self._asked.timings_per_token:
            piece["timings"] = _timings(generation)
        if not generation.finish_reason:
            return data_event(piece)
        last = self._chosen(self._piece(index, "", ()) | self._ending(index))
        return data_event(piece) + data_event(last)

    def _piece(
        self, index: int, text: str, tokens: Sequence[Token], with_ids: bool = True
    ) -> dict[str, Any]:
        generation, tokenizer = self.generations[index], self._context.pipeline.tokenizer
        piece = {
            "index": index,
            "content": text,
            "tokens": [token.id for token in tokens if with_ids],
            "stop": False,
            "tokens_predicted": len(generation.tokens),
            "tokens_evaluated": len(generation.request.prompt),
        }
        if scored := [scored_token(tokenizer, t.id, t.logprob) for t in tokens if t.logprob]:
            piece["completion_probabilities"] = scored
        return piece

    def _ending(self, index: int) -> dict[str, Any]:
        generation, context = self.generations[index], self._context
        request, max_len = generation.request, context.pipeline.engine.max_model_len
        stop_type = "word" if generation.stop_string else "eos"
        is_full = len(request.prompt) + len(generation.tokens) >= max_len
        return {
            "stop": True,
            "stop_type": "limit" if generation.finish_reason == "length" else stop_type,
            "stopping_word": generation.stop_string or "",
            "model": context.model_name,
            "truncated": is_full or context.prompts[index // self._n].truncated,
            "tokens_cached": request.cached_tokens,
            "generation_settings": _settings(request.sampling, context.options.max_tokens),
            "timings": _timings(generation),
        }

    def _chosen(self, result: dict[str, Any]) -> dict[str, Any]:
        """A nested member keeps its whole path as its name."""
        chosen = {}
        for path in self._asked.response_fields:
            value: Any = result
            for name in path.split("/"):
                value = value.get(name) if isinstance(value, dict) else None
            if value is not None:
                chosen[path] = value
        return chosen if self._asked.response_fields else result


def properties(model_name: str, pipeline: Pipeline) -> dict[str, Any]:
    template, engine = pipeline.template, pipeline.engine
    special = template.special_tokens if template else {}
    return {
        "default_generation_settings": {
            "n_ctx": engine.max_model_len,
            "params": _settings(pipeline.sampling, None),
        },
        "total_slots": engine.max_running,
        "model_alias": model_name,
        "model_path": model_name,
        "modalities": {"vision": engine.image_format is not None, "audio": False},
        "chat_template": template.source if template else "",
        "bos_token": special.get("bos_token", ""),
        "eos_token": special.get("eos_token", ""),
        "build_info": f"ktrt {version('ktrt')}",
    }


def _mixed_prompt(pipeline: Pipeline, pieces: Sequence[Any]) -> Prompt:
    token_ids: list[int] = []
    for at, piece in enumerate(pieces):
        given = [piece] if isinstance(piece, int) else piece
        token_ids += pipeline.text_prompt(given, add_special_tokens=at == 0).token_ids
        pipeline.require_room(Prompt(token_ids))
    return Prompt(token_ids)


def _settings(params: Sampling, max_tokens: int | None) -> dict[str, Any]:
    return {name: getattr(params, name) for name in _SETTINGS.split()} | {
        "n_predict": (params.max_new_tokens or -1) if max_tokens is None else max_tokens,
        "seed": _RANDOM_SEED if params.seed is None else params.seed,
        "samplers": LLAMA_CPP_ORDER if params.samplers is None else params.samplers,
        "repeat_penalty": params.repetition_penalty,
        "repeat_last_n": params.penalty_last_n,
        "stop": [params.stop] if isinstance(params.stop, str) else params.stop,
    }


def _timings(generation: Generation) -> dict[str, float]:
    return Timings.of([generation], 1).reported()
