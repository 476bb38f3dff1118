"""How a pack is to be run: the options of the commands and of `ktrt.load`, checked."""

from dataclasses import dataclass

from ktformats.errors import InputError
from ktformats.files import is_count
from ktrt.backends.hybrid.request import parse_devices
from ktrt.backends.native.caches import KV_ENCODINGS
from ktrt.engine.engine import MAX_WAITING

GPU_PREFILL_THRESHOLD = 2048
DRAFT_TOKENS = {"off": 0, "ngram": 15, "mtp": 3}


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    kv_cache_dtype: str = "f16"
    chunked_prefill_size: int | None = None
    max_total_tokens: int | None = None
    skip_checks: bool = False
    mlock: bool = False
    huge_pages: bool = False
    gpu_experts: int | str = "auto"
    gpu_prefill_threshold: int | None = None
    gpu_memory_share: float | None = None
    max_running_requests: int = 64
    max_queued_requests: int = MAX_WAITING
    prefix_cache_size: int | None = None  # In bytes.
    speculative: str = "off"
    speculative_tokens: int | None = None

    @property
    def draft_tokens(self) -> int:
        usual = DRAFT_TOKENS[self.speculative]
        return usual and (self.speculative_tokens or usual)

    @property
    def slots(self) -> int:
        """A recurrent model needs one for each draft, too."""
        return self.max_running_requests + self.draft_tokens

    def __post_init__(self) -> None:
        parse_devices(self.device)
        if self.gpu_experts != "auto" and not is_count(self.gpu_experts, 0):
            raise InputError(
                f"--gpu-experts must be auto or a whole number, not {self.gpu_experts!r}."
            )
        if self.kv_cache_dtype not in KV_ENCODINGS:
            raise InputError(f"kv_cache_dtype must be one of {', '.join(KV_ENCODINGS)}.")
        for name in ("threads", "max_model_len", "chunked_prefill_size", "gpu_prefill_threshold"):
            if (value := getattr(self, name)) is not None and not is_count(value, 1):
                raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if self.speculative not in DRAFT_TOKENS:
            raise InputError(f"speculative must be one of {', '.join(DRAFT_TOKENS)}.")
        if self.speculative_tokens and self.speculative == "off":
            raise InputError("--speculative-tokens needs --speculative ngram or mtp.")
        threshold, chunk = self.gpu_prefill_threshold, self.chunked_prefill_size
        if threshold and chunk and chunk <= threshold:
            raise InputError(
                f"Steps of {chunk} tokens never pass a --gpu-prefill-threshold of {threshold}. "
                "Raise --chunked-prefill-size above it."
            )
