"""Checkpoints as people download them. Each kind yields the same float32 weights."""

from ktconvert.sources.locate import locate
from ktconvert.sources.safetensors import SafetensorsSource as Source

__all__ = ["Source", "open_source"]


def open_source(source: str) -> Source:
    """`source` is a folder or a Hugging Face id."""
    return Source(locate(source))
