"""A pack's matrices, as the native kernels take them."""

from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.repack import native_parts


def mapped_matrix(pack: Pack, name: str, node: int = 0) -> _native.Matrix:
    storage, parts = native_parts(pack, name, node)
    grouping = None
    if given := storage.grouping:
        offset = getattr(_native.Offset, given.offset.replace("-", "_"))
        grouping = _native.Grouping(given.inputs, getattr(_native.Encoding, given.scale), offset)
    try:
        return _native.Matrix(
            getattr(_native.Encoding, storage.codec.kernel),
            storage.experts,
            storage.shape[-2],
            storage.shape[-1],
            storage.block,
            parts["codes" if "codes" in parts else "values"],
            parts.get("scales"),
            parts.get("groups", parts.get("subscales")),
            parts.get("order"),
            grouping,
        )
    except ValueError as error:
        raise pack.damaged(pack.manifest.tensors[name].file, f"in {name}, {error}") from None


def mapped_slices(pack: Pack, name: str) -> list[_native.Matrix]:
    """A layout may cut each expert into narrower ones, whose outputs add."""
    return [mapped_matrix(pack, name, node) for node in range(pack.storage(name).slices)]
