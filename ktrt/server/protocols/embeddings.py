"""OpenAI's and Ollama's embeddings: the last token's final hidden state, at unit length."""

import asyncio
import base64
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ktformats.errors import InputError
from ktrt.cancellation import check_cancelled
from ktrt.engine.engine import Engine
from ktrt.inference.lengths import encode_start, require_tokens
from ktrt.inference.pipeline import Pipeline
from ktrt.server.parameters import Parameters, Texts, as_batch

MAX_INPUTS = 2048
_AT_ONCE = 32  # So that a large batch leaves room in the queue for others.


class EmbeddingParameters(Parameters):
    prompt_field = "input"

    input: Texts
    dimensions: int | None = None

    def token_lists(self, pipeline: Pipeline) -> list[Sequence[int]]:
        batch = as_batch(self.input, "input", MAX_INPUTS)
        inputs = []
        for index, given in enumerate(batch):
            check_cancelled()
            if not (tokens := self._tokens(pipeline, given)):
                raise InputError(f"input[{index}] is empty. Give at least one token.", "input")
            require_tokens(len(tokens), pipeline.engine.max_model_len, f" in input[{index}]")
            pipeline.require_known(tokens, "input")
            inputs.append(tokens)
        return inputs

    @abstractmethod
    def answer(self, vectors: list[np.ndarray], tokens: int) -> dict[str, Any]: ...

    def _tokens(self, pipeline: Pipeline, given: str | list[int]) -> Sequence[int]:
        return pipeline.text_prompt(given).token_ids


class OpenAiEmbeddingParameters(EmbeddingParameters):
    encoding_format: Literal["float", "base64"] = "float"

    def answer(self, vectors: list[np.ndarray], tokens: int) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "usage": usage}

    def _encoded(self, vector: np.ndarray) -> list[float] | str:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


class OllamaEmbeddingParameters(EmbeddingParameters):
    advisory = "keep_alive options"

    truncate: bool = True

    def _tokens(self, pipeline: Pipeline, given: str | list[int]) -> Sequence[int]:
        if not self.truncate:
            return super()._tokens(pipeline, given)
        context = pipeline.engine.max_model_len
        if isinstance(given, str):
            return encode_start(pipeline.tokenizer, given, context)
        return given[:context]

    def answer(self, vectors: list[np.ndarray], tokens: int) -> dict[str, Any]:
        return {"embeddings": [v.tolist() for v in vectors], "prompt_eval_count": tokens}


async def embed(
    engine: Engine, inputs: list[Sequence[int]], dimensions: int | None
) -> list[np.ndarray]:
    """Drops the rest of the work if it is cancelled, or if one input fails."""
    vectors = []
    for start in range(0, len(inputs), _AT_ONCE):
        futures = engine.embed(*inputs[start : start + _AT_ONCE])
        try:
            for future in futures:
                vectors.append(await asyncio.wrap_future(future))
                if dimensions not in (None, width := len(vectors[0])):
                    raise InputError(f"dimensions can only be this model's {width}.", "dimensions")
        finally:
            for future in futures:
                future.cancel()
    return vectors
