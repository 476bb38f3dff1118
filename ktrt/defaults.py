"""The settings that depend on the model and the machine, where the user gives none."""

from ktformats.reader import Pack
from ktrt.backends.contents import Contents
from ktrt.models import model_of
from ktrt.models.decoder import Decoder
from ktrt.ops import RowState
from ktrt.settings import Settings

_LEAST_STEP, _LARGEST_STEP = 512, 4096
# So many rows take about twice as long to multiply by a weight as that weight takes to fetch.
_EXPERT_ROWS = {"amx": 128, "avx512": 64, "avxvnni": 64}
_OTHER_EXPERT_ROWS = 32
_EXPANDING_STEP = 2048  # Expanding MLA's latents is then a sixth of its attention.
_SCRATCH_BYTES_PER_WIDTH = 100  # For each token of a step and each unit of the hidden size.


def kv_cache_dtype(pack: Pack, settings: Settings) -> str:
    return planned_kv_dtype(pack, model_of(pack), settings)


def planned_kv_dtype(pack: Contents, model: Decoder, settings: Settings) -> str:
    """An int8 cache adds under a tenth to the KL divergence of weights that were rounded to four
    bits, but more to that of weights which are closer to their source."""
    if settings.kv_cache_dtype != "auto":
        return settings.kv_cache_dtype
    experts = [pack.storage(w.name) for w in model.main_weights if w.role == "expert"]
    coarse = sum(each.codec.bits <= 4 and not each.codec.keeps_codes for each in experts)
    return "int8" if 2 * coarse > len(experts) else "f16"


def resident_bytes(pack: Contents, model: Decoder) -> int:
    """Gives the bytes that should stay in memory, which leaves out the tables."""
    return pack.nbytes - sum(pack.storage(table.name).nbytes for table in model.tables)


def scratch_bytes(model: Decoder, tokens: int) -> int:
    """Estimates what a step of so many tokens takes on the CPU."""
    return _SCRATCH_BYTES_PER_WIDTH * model.hidden_size * tokens


def step_tokens(
    pack: Contents, model: Decoder, memory: int, kernels: str, settings: Settings
) -> int:
    """The most tokens in a step on the CPU. Other requests wait for it, so it is no longer than
    keeps the matrix units busy."""
    if settings.chunked_prefill_size:
        return settings.chunked_prefill_size
    experts = max((w.experts for w in model.main_weights if w.role == "expert"), default=1)
    wanted = _EXPERT_ROWS.get(kernels, _OTHER_EXPERT_ROWS) * experts // model.top_k
    if any(isinstance(state, RowState) and state.rope_dim for state in model.states):
        wanted = max(wanted, _EXPANDING_STEP)
    spare = max(memory - resident_bytes(pack, model), memory // 16)
    affordable = spare // 4 // scratch_bytes(model, 1)
    step = _LEAST_STEP
    while step < min(wanted, _LARGEST_STEP) and 2 * step <= affordable:
        step *= 2
    return step
