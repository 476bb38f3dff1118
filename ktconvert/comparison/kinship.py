"""Refuses a candidate that is not the source's model."""

from collections.abc import Mapping, Sequence

import torch

from ktconvert.comparison.candidates import Candidate
from ktconvert.sources import Source
from ktconvert.sources.agreement import differences
from ktconvert.sources.wording import listed
from ktformats.errors import InputError
from ktrt.models import FAMILIES

# Rounding to two bits keeps a cosine of over 0.9, and unrelated weights have one near zero.
_LEAST_COSINE = 0.5


def require_same_definition(
    candidate: Candidate, source: Source, tokens: Mapping[int, str | None]
) -> None:
    """Reads no weights. `tokens` has the source's spelling of each token of the text."""
    ours, theirs = candidate.family, source.family
    if FAMILIES[ours].gguf_architecture != FAMILIES[theirs].gguf_architecture:
        raise _refusal(candidate, source, [f"it is a {ours} model, and the source a {theirs} one"])
    if found := differences(candidate.model, source.model, ("it", "the source")):
        raise _refusal(candidate, source, found)
    if found := [
        f"token {index} is {own!r:.40} in it and {tokens[index]!r:.40} in the source"
        for index, own in candidate.spellings(tokens).items()
        if _plain(own) != _plain(tokens[index])
    ]:
        raise _refusal(candidate, source, found)


def require_same_embedding(
    candidate: Candidate, source: Source, own: torch.Tensor, expected: torch.Tensor
) -> None:
    """Takes the rows of some tokens, by the candidate and by the source."""
    cosine = float(torch.cosine_similarity(own.flatten(), expected.flatten(), dim=0))
    if cosine < _LEAST_COSINE:
        cause = f"it has the same shapes but other weights (the embeddings' cosine is {cosine:.2f})"
        raise _refusal(candidate, source, [cause])


def _plain(token: str | None) -> str:
    """llama.cpp's converter spells the spaces of added tokens as plain ones."""
    return (token or "").replace("▁", " ")


def _refusal(candidate: Candidate, source: Source, causes: Sequence[str]) -> InputError:
    return InputError(
        f"{candidate.given} was not made from {source.location.name}: {listed(causes, 4, '; ')}. "
        "Leave it out, or give its own model as --source."
    )
