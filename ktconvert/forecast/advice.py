"""Looks for flags that get more context from a GPU than the server's defaults do."""

import bisect

from ktconvert.planning.fit import Serving
from ktformats.errors import InputError
from ktrt.settings import Settings

_SHORT_STEP = 1024  # It frees most of the work space, and the buffers for streaming.
_UNIT = 1024


def gpu_flags(serving: Serving) -> list[str] | None:
    """Gives None if the defaults hold a useful context, or if no flags do better."""
    useful, usual = serving.useful_context, serving.max_context if serving.gpu else 0
    if not serving.machine.gpu_memory or usual >= useful:
        return None
    if _holds(serving, useful, None):
        return ["--max-model-len", str(useful)]
    lengths = [*range(usual + _UNIT - usual % _UNIT, useful, _UNIT), useful]
    count = bisect.bisect(lengths, False, key=lambda n: not _holds(serving, n, _SHORT_STEP))
    if not count:
        return None
    return ["--max-model-len", str(lengths[count - 1]), "--chunked-prefill-size", str(_SHORT_STEP)]


def _holds(serving: Serving, context: int, step: int | None) -> bool:
    try:
        serving.plan_gpu(Settings(max_model_len=context, chunked_prefill_size=step))
    except InputError:
        return False
    return True
