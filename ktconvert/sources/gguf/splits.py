"""Joins the files of a split GGUF."""

from dataclasses import replace
from pathlib import Path

from ktconvert.sources.gguf.header import Header, read_header
from ktconvert.sources.gguf.tensor import GgufTensor
from ktconvert.sources.gguf_names import set_of
from ktconvert.sources.wording import listed
from ktformats.errors import InputError

_FIX = "Download all the splits of one quantization again."


def read_splits(path: Path) -> tuple[Header, list[Path]]:
    """Takes any one split, and gives the first's metadata with all the tensors, and the files."""
    paths = [path.with_name(name) for name in set_of(path.name).files]
    if len(paths) > 1 and (missing := [each.name for each in paths if not each.is_file()]):
        raise InputError(
            f"{path.parent} lacks {len(missing)} of this GGUF's {len(paths)} splits: "
            f"{listed(missing)}. Download all of them into one folder."
        )
    first = read_header(paths[0])
    if len(paths) == 1:
        if (count := first.get("split.count", int, 0)) > 1:
            raise InputError(
                f"{path} is one of {count} splits, and its name does not lead to the others. "
                f"Give them their names back, which end as in -00001-of-{count:05}.gguf."
            )
        return first, paths

    total = first.get("split.tensors.count", int)
    tensors: dict[str, GgufTensor] = {}
    for number, each in enumerate(paths):
        header = read_header(each) if number else first
        _check_place(header, number, len(paths), total)
        for name, tensor in header.tensors.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise InputError(
                    f"Both {tensors[name].path} and {each} hold {name}, "
                    f"so they are from different sets. {_FIX}"
                )
    if len(tensors) != total:
        raise InputError(
            f"{paths[0]} expects {total} tensors and its splits hold {len(tensors)}, "
            f"so one of them is from another set. {_FIX}"
        )
    return replace(first, tensors=tensors), paths


def _check_place(header: Header, number: int, count: int, total: int | None) -> None:
    expected = {"split.no": number, "split.count": count, "split.tensors.count": total}
    for key, value in expected.items():
        if (found := header.get(key, int)) != value:
            raise InputError(
                f"{header.path} is from another set of splits, or was renamed: its {key} is "
                f"{'missing' if found is None else found} where {value} is expected. {_FIX}"
            )
