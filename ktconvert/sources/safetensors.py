"""BF16, F16 and F32 safetensors, read a few rows at a time."""

import math
from dataclasses import dataclass

import numpy as np
from safetensors import safe_open

from ktconvert.sources.locate import Location
from ktconvert.sources.metadata import read_model, read_text_setup
from ktconvert.sources.shards import ShardTensor, find_tensors
from ktformats.errors import InputError
from ktformats.panels import widen_bf16
from ktrt.ops import Stored, Weight

_NUMPY_TYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_LARGEST_WEIGHT = 1e30  # Past this, even a rotation overflows.
_RECOMPUTED = ".rotary_emb.inv_freq"  # Older checkpoints saved this buffer.


@dataclass(frozen=True)
class _Place:
    """Where one vector or matrix lies within a tensor."""

    tensor: ShardTensor
    stack_index: tuple[int, ...]
    first_row: int


class SafetensorsSource:
    """Opening it checks every name, type and shape; reading checks the values."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.family, self.model = read_model(location.folder)
        self.text = read_text_setup(location.folder)
        self._tensors = find_tensors(location.folder)
        self._places = {weight.name: self._find(weight) for weight in self.model.weights}
        self._refuse_unused()

    @property
    def nbytes(self) -> int:
        return sum(tensor.placed.array.nbytes for tensor in self._tensors.values())

    def dtype(self, weight: Weight) -> str:
        return self._places[weight.name][0].tensor.placed.array.dtype

    def read(self, weight: Weight, expert: int = 0, rows: slice = slice(None)) -> np.ndarray:
        """A float32 vector, or some rows of one matrix. Safe from any thread."""
        place = self._places[weight.name][expert]
        tensor, array = place.tensor, place.tensor.placed.array
        outputs, *row_shape = weight.shape[-2:]
        start, stop, _ = rows.indices(outputs)
        first = place.first_row + start + sum(i * array.shape[1] for i in place.stack_index)
        raw = np.empty((stop - start, *row_shape), _NUMPY_TYPES[array.dtype])
        with tensor.path.open("rb") as file:
            file.seek(tensor.placed.offset + first * math.prod(row_shape) * raw.itemsize)
            if file.readinto(raw.data) != raw.nbytes:
                raise InputError(f"{tensor.path} became shorter while it was being read.")
        values = widen_bf16(raw) if array.dtype == "BF16" else raw.astype(np.float32, copy=False)
        if not (values.min() > -_LARGEST_WEIGHT and values.max() < _LARGEST_WEIGHT):
            row, *rest = bad = np.argwhere(~(np.abs(values) < _LARGEST_WEIGHT))[0].tolist()
            index = [*place.stack_index, place.first_row + start + row, *rest]
            raise InputError(
                f"{tensor.path}: tensor {tensor.name} holds {values[tuple(bad)]} at {index}. "
                "The checkpoint is damaged: download or export it again."
            )
        return values

    def read_again(self, weight: Weight, expert: int, rows: slice) -> np.ndarray:
        """What `read` should give, by way of the safetensors library and torch."""
        stored = self._spelling(weight)
        place = self._places[weight.name][expert]
        outputs = weight.shape[-2:][0]
        start, stop, _ = rows.indices(outputs)
        part = slice(stored.part * outputs + start, stored.part * outputs + stop)
        stacked = len(weight.shape) == 3 and "{expert}" not in stored.name
        with safe_open(place.tensor.path, "pt") as file:
            tensor = file.get_slice(stored.name.format(expert=expert))
            return (tensor[expert, part] if stacked else tensor[part]).float().numpy()

    def _spelling(self, weight: Weight) -> Stored:
        for stored in weight.stored:
            if stored.name.format(expert=0) in self._tensors:
                return stored
        raise self._missing(weight.stored[0].name)

    def _find(self, weight: Weight) -> list[_Place]:
        """One place for each expert."""
        stored = self._spelling(weight)
        outputs, *row_shape = weight.shape[-2:]
        stack = weight.shape[:-2] if "{expert}" not in stored.name else ()
        shape = (*stack, outputs * stored.of, *row_shape)
        return [
            _Place(
                self._checked(stored.name.format(expert=expert), shape),
                (expert,) * len(stack),
                stored.part * outputs,
            )
            for expert in range(weight.experts)
        ]

    def _checked(self, name: str, shape: tuple[int, ...]) -> ShardTensor:
        if name not in self._tensors:
            raise self._missing(name)
        tensor = self._tensors[name]
        array = tensor.placed.array
        if array.dtype not in _NUMPY_TYPES:
            raise InputError(
                f"{tensor.path}: tensor {name} is {array.dtype}, and this version converts only "
                f"{', '.join(_NUMPY_TYPES)}. Give the unquantized model."
            )
        if array.shape != shape:
            raise InputError(
                f"{tensor.path}: tensor {name} is {list(array.shape)}, and by config.json it is "
                f"{list(shape)}. Use the config that came with these weights."
            )
        return tensor

    def _refuse_unused(self) -> None:
        used = {place.tensor.name for places in self._places.values() for place in places}
        if self.model.head is self.model.embedding:
            used |= self._tied_copies(self.model.head)
        for name, tensor in self._tensors.items():
            if name not in used and not name.endswith(_RECOMPUTED):
                raise InputError(
                    f"{tensor.path} holds {name}, which a {self.family} model with this "
                    "config.json does not use. Use the config that came with these weights."
                )

    def _tied_copies(self, head: Weight) -> set[str]:
        """A tied table may be saved under both of its names, but then both must agree."""
        names = {stored.name for stored in head.stored} & self._tensors.keys()
        for name in names - {self._spelling(head).name}:
            copy = Weight(name, head.shape, head.role, (Stored(name),))
            self._places[name] = self._find(copy)
            for rows in head.row_blocks():
                if not np.array_equal(self.read(copy, 0, rows), self.read(head, 0, rows)):
                    raise InputError(
                        f"{self._tensors[name].path}: {name} differs from the embedding, though "
                        "config.json ties them. Set tie_word_embeddings to false there."
                    )
        return names

    def _missing(self, name: str) -> InputError:
        return InputError(
            f"{self.location.folder} lacks the tensor {name}. "
            "A shard is missing, or config.json belongs to another model."
        )
