"""How a reply is drawn, in the spellings of OpenAI, llama.cpp, vLLM and SGLang."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

from pydantic import Field

from ktformats.errors import InputError
from ktrt.engine.request import Sampling
from ktrt.inference.options import AS_MANY_AS_FIT, LLAMA_CPP_LAST_N, Options
from ktrt.inference.pipeline import Pipeline
from ktrt.server.parameters import GenerationParameters
from ktrt.server.protocols.formats import FormatParameters
from ktrt.server.protocols.sampler_order import Samplers, ordered, sampler_names, unknown_samplers
from ktrt.validation import Absent, Empty, Off, Only, Tagged, aliased

MAX_WORDS = 1024  # In bad_words, and as texts in logit_bias.
MAX_WORD_LENGTH = 256

_RANDOM_SEED = -1
_MOST_BIAS = 100
_SAMPLING_FIELDS = frozenset(field.name for field in fields(Sampling))
_Word = Annotated[str, Field(max_length=MAX_WORD_LENGTH)]
_Pair = Annotated[
    list[Annotated[int | float | bool | _Word, Tagged]], Field(min_length=2, max_length=2)
]


class SamplingParameters(GenerationParameters, FormatParameters):
    """Fields that have the names of `Sampling`'s go to it, and it checks their ranges."""

    advisory = """
        adaptive_decay backend_sampling cache_prompt id_slot length_penalty n_cache_reuse n_discard
        n_keep priority spaces_between_special_tokens sse_ping_interval t_max_prompt_ms
    """

    max_tokens: int | None = aliased(
        "max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens"
    )
    n_predict: int | None = aliased("n_predict", "num_predict")
    min_new_tokens: int | None = aliased("min_tokens", "min_new_tokens")
    stop: Annotated[str | list[str] | None, Tagged] = aliased("stop", "stop_sequences")
    stop_token_ids: list[int] = Field(default_factory=list)
    include_stop_str_in_output: bool | None = aliased("include_stop_str_in_output", "no_stop_trim")
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    seed: int | None = aliased("seed", "sampling_seed")
    temperature: float | None = None
    top_k: int | None = Field(default=None, lt=2**31)
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = aliased("typical_p", "typ_p")
    top_n_sigma: float | None = None
    min_keep: int | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat: int | None = aliased("mirostat", "mirostat_mode")
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    samplers: Samplers = None

    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    penalty_last_n: int | None = aliased("repeat_last_n", "repetition_penalty_range")
    no_repeat_ngram_size: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Annotated[str | list[str] | None, Tagged] = None
    logit_bias: Annotated[dict[str, Annotated[float | bool, Tagged]] | list[_Pair], Tagged] = Field(
        default_factory=dict
    )
    bad_words: list[_Word] = Field(default_factory=list, max_length=MAX_WORDS)

    n_indent: int = Field(default=0, ge=0)
    t_max_predict_ms: float = 0

    adaptive_target: float = Field(default=-1, lt=0)
    allowed_token_ids: Empty = None
    custom_logit_processor: Empty = None
    logits_processors: Empty = None
    lora: Empty = None
    lora_path: Empty = None
    post_sampling_probs: Off = None
    prompt_logprobs: Absent = None
    stop_regex: Empty = None
    truncate_prompt_tokens: Annotated[Any, Only(-1)] = None
    use_beam_search: Off = None

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"samplers.{n}" for n in unknown_samplers(sampler_names(self.samplers or [])))

    def field_names(self) -> Mapping[str, str]:
        names = dict(super().field_names())
        if self.n_predict is not None:
            names["max_tokens"] = names["n_predict"]
        if self.repetition_penalty is None:
            names["repetition_penalty"] = "repeat_penalty"
        with suppress(InputError):  # That may be the very error which needs a name.
            if form := self.format():
                names["response_format"] = names.get(form.field, form.field)
        return names

    def _options(
        self,
        pipeline: Pipeline,
        default_max_tokens: int | None = None,
        may_be_empty: bool = False,
        **others: Any,
    ) -> Options:
        max_tokens = default_max_tokens if self.max_tokens is None else self.max_tokens
        if self.n_predict is not None:
            max_tokens, may_be_empty = max(self.n_predict, AS_MANY_AS_FIT), True
        return Options(
            max_tokens,
            self._sampling(pipeline.sampling) | {"logit_bias": self._biases(pipeline)},
            self.ignore_eos,
            self.stop_token_ids,
            list(self._bad_words(pipeline)),
            self.format(),
            may_be_empty=may_be_empty,
            keep_stop=bool(self.include_stop_str_in_output),
            show_special_tokens=not self.skip_special_tokens,
            min_indent=self.n_indent,
            decode_seconds=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
            **others,
        )

    def _sampling(self, defaults: Sampling) -> dict[str, Any]:
        chosen = {name: value for name, value in vars(self).items() if name in _SAMPLING_FIELDS}
        if self.seed == _RANDOM_SEED:
            chosen["seed"] = None
        if self.repetition_penalty is None and self.repeat_penalty is not None:
            chosen["repetition_penalty"] = self.repeat_penalty
            if self.penalty_last_n is None and defaults.penalty_last_n < 0:
                chosen["penalty_last_n"] = LLAMA_CPP_LAST_N
        if isinstance(breakers := self.dry_sequence_breakers, str):
            chosen["dry_sequence_breakers"] = _listed(breakers)
        return chosen if self.samplers is None else chosen | ordered(sampler_names(self.samplers))

    def _biases(self, pipeline: Pipeline) -> dict[int, float]:
        if isinstance(given := self.logit_bias, dict):
            if not all(key.isdecimal() and len(key) < 11 for key in given):
                raise InputError("The keys of logit_bias must be token ids.", "logit_bias")
            return {int(key): _bias(bias) for key, bias in given.items()}
        if sum(isinstance(token, str) for token, _ in given) > MAX_WORDS:
            raise InputError(f"logit_bias may hold at most {MAX_WORDS} texts.", "logit_bias")
        biases: defaultdict[int, float] = defaultdict(float)
        for token, bias in given:
            if isinstance(token, bool | float):
                raise InputError("A pair in logit_bias starts with an id or a text.", "logit_bias")
            for each in (
                [token] if isinstance(token, int) else pipeline.tokenizer.encode(token, False)
            ):
                biases[each] += _bias(bias)
        # llama.cpp's pairs have no limit, and past ours nothing changes.
        return {token: max(-_MOST_BIAS, min(bias, _MOST_BIAS)) for token, bias in biases.items()}

    def _bad_words(self, pipeline: Pipeline) -> Iterator[list[int]]:
        """A word has other tokens after a space. If the space is its own, the plain ban holds."""
        for word in filter(None, map(str.lstrip, self.bad_words)):
            plain, spaced = (pipeline.tokenizer.encode(text, False) for text in (word, f" {word}"))
            yield from filter(None, [plain] if spaced[1:] == plain else [plain, spaced])


def _bias(given: object) -> float:
    """False is a ban."""
    if given is False:
        return -_MOST_BIAS
    if given is True or not isinstance(given, int | float) or abs(given) > 1e30:
        raise InputError("Each logit_bias must be a number or false.", "logit_bias")
    return given


def _listed(breakers: str) -> list[str]:
    """Front ends that also speak to text-generation-webui send the list as JSON in a text."""
    try:
        return json.loads(breakers if breakers.startswith("[") else f"[{breakers}]")
    except (ValueError, RecursionError):
        field = "dry_sequence_breakers"
        raise InputError(f"{field} must be a list of strings.", field) from None
