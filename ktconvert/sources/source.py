"""Finds each weight of a model among a checkpoint's tensors, and reads it a few rows at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from ktconvert.sources.agreement import differences
from ktconvert.sources.checkpoint import Checkpoint, Extent, Tensor
from ktconvert.sources.locate import Location
from ktconvert.sources.metadata import CONFIG_FILE
from ktformats.codecs import Int4Exact
from ktformats.errors import InputError
from ktformats.groups import Codes
from ktformats.storage import Storage
from ktrt.models import FAMILIES
from ktrt.models.decoder import LEFT_OUT_MTP
from ktrt.ops import Stored, Weight

_LARGEST_WEIGHT = 1e30  # Past this, even a rotation overflows.

_Reader = Callable[[Tensor, int, int], np.ndarray | None]


class DamagedTensorError(InputError):
    """No run on these files can succeed, so what one has written is worth nothing."""


@dataclass(frozen=True)
class _Place:
    """Where one weight lies: in one tensor, or in one for each expert."""

    weight: Weight
    way: Stored
    tensors: list[Tensor]

    def tensor(self, expert: int) -> Tensor:
        return self.tensors[expert if len(self.tensors) > 1 else 0]

    def rows(self, expert: int) -> np.ndarray:
        """The rows of the tensor that make up one matrix."""
        shape = self.tensor(expert).shape[: 1 if self.way.flattened else -1]
        numbered = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        picked = self.way.rows(numbered) if self.way.rows else numbered
        if len(self.tensors) > 1:
            return picked.ravel()
        if picked.ndim > 1 and len(picked) == self.weight.experts:  # Spares a copy of them all.
            return picked[expert].ravel()
        return picked.reshape(self.weight.experts, -1)[expert]

    def columns(self) -> np.ndarray | None:
        numbered = np.arange(self.tensors[0].shape[-1])
        return self.way.columns(numbered).ravel() if self.way.columns else None

    def read(self, reader: _Reader, expert: int, rows: slice) -> np.ndarray | None:
        tensor, way = self.tensor(expert), self.way
        if len(self.weight.shape) == 1:
            if (values := reader(tensor, 0, math.prod(tensor.shape[:-1]))) is None:
                return None
            values = values.reshape(tensor.shape)
            values = (way.rows(values) if way.rows else values).ravel()[rows]
        elif (
            len(tensor.shape) == 2
            and way == Stored(way.name, way.shape)
            and self.weight.experts == 1
        ):
            first, stop, _ = rows.indices(tensor.shape[0])  # A table has too many to number.
            return reader(tensor, first, stop)
        else:
            wanted = self.rows(expert) if way.transposed else self.rows(expert)[rows]
            first = int(wanted.min())
            run = math.prod(tensor.shape[1:-1]) if way.flattened else 1
            if (values := reader(tensor, run * first, run * (int(wanted.max()) + 1))) is None:
                return None
            values = values.reshape(-1, run * tensor.shape[-1])
            if (np.diff(wanted) != 1).any():
                values = values[wanted - first]
            if (columns := self.columns()) is not None:
                values = values[:, columns]
            values = np.ascontiguousarray(values.T[rows] if way.transposed else values)
        with np.errstate(all="ignore"):
            return way.adjust(values) if way.adjust else values


class Source:
    """Opening it checks every name, type and shape; reading checks the values."""

    def __init__(self, location: Location, checkpoint: Checkpoint) -> None:
        self.location, self.format = location, location.format
        self.family, self.model, self.text = checkpoint.family, checkpoint.model, checkpoint.text
        self.files = checkpoint.files
        self.experts_location: Location | None = None  # If they come from another source.
        self._tensors = checkpoint.tensors
        # What messages call the origin of the model's shapes.
        self._config_name = "GGUF header" if self.format == "gguf" else CONFIG_FILE
        self._places = {weight.name: self._place(weight) for weight in self.model.weights}
        self.left_out = self._account_for_the_rest()
        self.notes = [*checkpoint.notes, *self._lacking_parts()]
        # A pack made from a GGUF of this model may hold a tied table twice.
        self._places.setdefault("embedding", self._places["head"])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    @property
    def tensor_count(self) -> int:
        return len(self._tensors)

    def take_experts_from(self, other: "Source") -> None:
        """Takes the routed experts, or a dense model's MLPs."""
        labels = str(other.location.path), str(self.location.path)
        if found := differences(other.model, self.model, labels):
            raise InputError(f"The experts are not this model's: {'; '.join(found)}.")
        experts = (weight.name for weight in self.model.weights if weight.role == "expert")
        self._places |= {name: other._places[name] for name in experts if name in other._places}
        if self.model.mtp and not other.model.mtp:
            self.notes.append(
                f"{other.location.name} has no MTP layer, so all of that comes from "
                f"{self.location.name}."
            )
        self.files = [*self.files, *other.files]
        self.experts_location = other.location

    def kind(self, weight: Weight) -> str:
        return "+".join(dict.fromkeys(t.kind for t in self._places[weight.name].tensors))

    def code_bits(self, weight: Weight) -> float | None:
        """The bits for each weight, if the checkpoint holds integer codes."""
        bits = [tensor.code_bits for tensor in self._places[weight.name].tensors]
        return max(filter(None, bits)) if all(bits) else None

    def stored_bytes(self, weight: Weight) -> int:
        tensors = self._places[weight.name].tensors
        share = math.prod(weight.shape) / sum(math.prod(tensor.shape) for tensor in tensors)
        return round(share * sum(tensor.nbytes for tensor in tensors))

    def extents(self, weight: Weight) -> list[Extent]:
        return [each for tensor in self._places[weight.name].tensors for each in tensor.extents()]

    def exact_storage(self, weight: Weight) -> Storage | None:
        """The storage that keeps the checkpoint's own codes, if one can."""
        place = self._places[weight.name]
        [(grouping, lookup), *others] = {(t.grouping, t.lookup) for t in place.tensors}
        way = place.way
        if not (grouping or lookup) or others or way.transposed or way.adjust or way.flattened:
            return None
        if (columns := place.columns()) is not None and len(columns) < place.tensors[0].shape[-1]:
            return None
        permuted = place.way.columns or any(tensor.permuted for tensor in place.tensors)
        rotation = "permutation" if permuted else "none"
        return Storage(weight.shape, (lookup or Int4Exact).encoding, rotation, "tile", grouping)

    def read(self, weight: Weight, expert: int = 0, rows: slice = slice(None)) -> np.ndarray:
        """A float32 vector, or some rows of one matrix. Safe from any thread."""
        values = self._places[weight.name].read(_read_checked, expert, rows)
        assert values is not None
        return values

    def read_again(self, weight: Weight, expert: int, rows: slice) -> np.ndarray | None:
        """What `read` should give, by way of other code, where the format has any."""
        return self._places[weight.name].read(lambda t, a, b: t.read_again(a, b), expert, rows)

    def read_codes(self, weight: Weight, expert: int, rows: slice) -> Codes:
        """The weight must have an `exact_storage`."""
        place = self._places[weight.name]
        tensor = place.tensor(expert)
        if weight.role == "table":
            wanted = np.arange(*rows.indices(weight.shape[0]))
        else:
            wanted = place.rows(expert)[rows]
        first, stop = int(wanted.min()), int(wanted.max()) + 1
        codes = tensor.read_codes(first, stop)
        if tensor.lookup:
            sound = tensor.lookup.is_within(codes, _LARGEST_WEIGHT)
        else:
            assert tensor.grouping
            sound = codes.is_within(_LARGEST_WEIGHT, tensor.grouping)
        if not sound:
            _read_checked(tensor, first, stop)
        order = np.arange(tensor.shape[-1]) if codes.order is None else codes.order
        if (columns := place.columns()) is not None:
            order = np.argsort(columns)[order]
        return replace(codes.take(wanted - first), order=order)

    def _lacking_parts(self) -> Iterator[str]:
        model, name = self.model, self.location.name
        if model.knows_mtp and not model.mtp and LEFT_OUT_MTP not in self.left_out:
            yield f"{name} has no MTP layer, so the pack cannot run --speculative mtp."
        if FAMILIES[self.family].has_tower and not model.tower:
            fix = "Convert the whole model's safetensors"
            if self.format == "gguf":
                fix = "Add --mmproj with its mmproj file, or convert the model's safetensors"
            yield f"{name} has no vision tower, so the pack will take no images. {fix}."

    def _place(self, weight: Weight) -> _Place:
        try:
            return self._find(weight, self._spelling(weight))
        except InputError as error:
            if not (self.model.mtp and weight in self.model.mtp.weights):
                raise
            raise InputError(f"{error} Or pass --no-mtp, to leave out the MTP layer.") from None

    def _ways(self, weight: Weight) -> tuple[Stored, ...]:
        return weight.gguf if self.format == "gguf" else weight.stored

    def _spelling(self, weight: Weight) -> Stored:
        for way in self._ways(weight):
            if way.name.format(expert=0) in self._tensors:
                return way
        raise self._missing(self._ways(weight)[0].name.format(expert=0))

    def _find(self, weight: Weight, way: Stored) -> _Place:
        separate = "{expert}" in way.name
        shape = way.shape or (weight.shape[1:] if separate else weight.shape)
        names = [way.name.format(expert=e) for e in range(weight.experts if separate else 1)]
        return _Place(weight, way, [self._checked(name, shape) for name in names])

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise self._missing(name)
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.path}: tensor {name} is {list(tensor.shape)}, and by "
                f"{self._config_name} it is {list(shape)}. "
                "Use the config that came with these weights."
            )
        return tensor

    def _account_for_the_rest(self) -> Counter[str]:
        """How many tensors of each sort no pack needs. Any other is refused."""
        used = {tensor.name for place in self._places.values() for tensor in place.tensors}
        left_out = Counter({"a copy of the tied embedding": len(copies := self._tied_copies())})
        for name, tensor in self._tensors.items():
            if tensor.name in used or name in copies:
                continue
            sorts = (s for pattern, s in self.model.left_out.items() if fnmatchcase(name, pattern))
            if (sort := next(sorts, None)) is None:
                raise InputError(
                    f"{tensor.path} holds {name}, which a {self.family} model with this "
                    f"{self._config_name} does not use. "
                    "Use the config that came with these weights."
                )
            left_out[sort] += 1
        return +left_out

    def _tied_copies(self) -> set[str]:
        """A tied table may be saved under both of its names, but then both must agree."""
        head = self.model.head
        if head is not self.model.embedding:
            return set()
        copies = [way for way in self._ways(head) if way.name in self._tensors][1:]
        for way in copies:
            copy = self._find(head, way)
            for rows in head.row_blocks():
                values = copy.read(_read_checked, 0, rows)
                if values is None or not np.array_equal(values, self.read(head, 0, rows)):
                    raise InputError(
                        f"{copy.tensors[0].path}: {way.name} differs from the embedding, though "
                        f"{self._config_name} ties them. Set tie_word_embeddings to false there."
                    )
        return {way.name for way in copies}

    def _missing(self, name: str) -> InputError:
        return InputError(
            f"{self.location.path} lacks the tensor {name}. "
            f"A file is missing, or {self._config_name} belongs to another model."
        )


def _read_checked(tensor: Tensor, start: int, stop: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = tensor.read(start, stop)
    if not (values.min() > -_LARGEST_WEIGHT and values.max() < _LARGEST_WEIGHT):
        bad = int(np.argmax(~(np.abs(values) < _LARGEST_WEIGHT)))
        index = np.unravel_index(start * tensor.shape[-1] + bad, tensor.shape)
        raise DamagedTensorError(
            f"{tensor.path}: tensor {tensor.name} holds {values.flat[bad]} at "
            f"{list(map(int, index))}. The checkpoint is damaged: download or export it again."
        )
    return values
