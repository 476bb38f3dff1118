"""The inputs of a group of tokens that is not yet pooled, where no group straddles two pages."""

from ktrt.kv_cache.group import CachedSequence
from ktrt.kv_cache.window import WindowGroup


class TailGroup(WindowGroup):
    """A sequence resumes at a page's end, and so needs nothing of it."""

    def publish(self, sequence: CachedSequence, pages: range) -> None:
        pass
