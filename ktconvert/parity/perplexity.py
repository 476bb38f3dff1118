"""The source's perplexity on the form of the built-in text that parity was not measured on."""

import torch

from ktconvert import texts
from ktconvert.comparison.runners import FloatRunner
from ktconvert.comparison.scores import HEAD_TOKENS
from ktconvert.sources import Source
from ktconvert.workers import Workers
from ktrt.console import progress


def other_perplexity(source: Source, max_tokens: int, workers: Workers) -> float | None:
    """Gives None where the text has only one form, as for a model with no template."""
    usual = texts.load_passages(texts.PARITY, source, max_tokens)
    other = texts.load_passages(texts.PARITY, source, max_tokens, not texts.is_chat_only(source))
    if other == usual or not any(passage.scored for passage in other):
        return None
    runner = FloatRunner(source, workers)
    with progress("Perplexity", len(source.model.layers)) as advance:
        hidden = runner.walk([passage.tokens for passage in other], advance)
    following = torch.tensor([token for passage in other for token in passage.targets()])
    losses = [
        torch.nn.functional.cross_entropy(
            runner.logits(hidden[rows]), following[rows], reduction="none"
        )
        for rows in torch.where(following >= 0)[0].split(HEAD_TOKENS)
    ]
    return float(torch.cat(losses).double().mean().exp())
