"""What a family's file offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.gguf_keys import GgufKeys


@dataclass(frozen=True)
class Family:
    """`from_gguf` gives the settings of config.json that are this family's own; the converter
    derives those that all families share. It gives None if the file is of another family with the
    same architecture."""

    build: Callable[[Config], Decoder]
    gguf_architecture: str
    from_gguf: Callable[[GgufKeys], dict[str, Any] | None] = lambda keys: {}
    chat_template: Path | None = None  # For a family that ships none.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Of its class in transformers.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Any other value is refused.
    respell: Callable[[Config], dict[str, Any]] = lambda config: {}  # From its own keys to ours.
    has_window: bool = False  # Whether it honours a `sliding_window`.
    partial_rope: bool = False  # Whether RoPE may rotate only a part of a head.
    layer_types: tuple[str, ...] = ()  # Those that only it knows.
    buffers: tuple[str, ...] = ()  # Tensors of integers whose last names are settings too.
    has_tower: bool = False  # Whether it builds one from `vision_config`.
