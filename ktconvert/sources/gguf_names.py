"""What the names of GGUF files say: which are splits of one model, and their quantization."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?F16|F32|(?:MX|NV)?FP\d+)(?:_[a-z0-9]{1,3})*(?![a-z0-9])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class GgufSet:
    """One model's files, whether or not they all exist."""

    stem: str  # With the folders, if the name had any.
    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return PurePosixPath(self.stem).name

    @property
    def tag(self) -> str:
        """The tag is as in `repo:Q4_K_M`. Some repositories have it only as the folder's name."""
        return quantization_in(self.stem) or self.name


def quantization_in(name: str) -> str | None:
    found = _QUANTIZATION.findall(name)
    return found[-1] if found else None


def has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def set_of(name: str) -> GgufSet:
    split = _SPLIT.fullmatch(name)
    if split and 1 <= int(split[2]) <= int(split[3]):
        stem, _, count, suffix = split.groups()
        numbers = range(1, int(count) + 1)
        return GgufSet(stem, tuple(f"{stem}-{n:05}-of-{count}{suffix}" for n in numbers))
    return GgufSet(name[: -len(".gguf")] if has_gguf_suffix(name) else name, (name,))


def model_sets(names: Iterable[str]) -> list[GgufSet]:
    """Leaves out the GGUFs that lie beside a model: vision projectors and importance matrices."""
    sets: list[GgufSet] = []
    seen: set[str] = set()
    for name in sorted(filter(has_gguf_suffix, names)):
        own = PurePosixPath(name).name.lower()
        beside = "mmproj" in own or ("imatrix" in own and not quantization_in(own))
        if not (name in seen or beside or own.startswith(".")):
            sets.append(set_of(name))
            seen.update(sets[-1].files)
    return sets


def with_tag(sets: list[GgufSet], tag: str) -> list[GgufSet]:
    """`tag` may also be a file's name, or leave out Unsloth's UD- where that is not ambiguous."""
    wanted, name = tag.lower(), set_of(tag).stem.lower()
    return (
        [each for each in sets if each.stem.lower() == name]
        or [each for each in sets if wanted == each.tag.lower() or name == each.name.lower()]
        or [each for each in sets if each.tag.lower() == f"ud-{wanted}"]
    )
