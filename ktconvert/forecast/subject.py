"""Opens whatever MODEL names, and reads no weights."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ktconvert import texts
from ktconvert.forecast import standin
from ktconvert.sources import Source, open_headers
from ktconvert.sources.locate import is_hub_id, locate
from ktconvert.sources.metadata import CONFIG_FILE
from ktconvert.targets import CALIBRATION_TOKENS, PARITY_TOKENS
from ktformats.errors import InputError
from ktformats.manifest import is_pack
from ktformats.reader import Pack

_BYTES_PER_TOKEN = 4  # Of the built-in texts, where there is no tokenizer to count with.
_TEXTS = (texts.CALIBRATION, CALIBRATION_TOKENS), (texts.PARITY, PARITY_TOKENS)


@dataclass(frozen=True)
class Subject:
    source: Source
    notes: list[str]
    calibration_tokens: int
    parity_tokens: int
    pack: Pack | None = None  # If MODEL is one.


@contextlib.contextmanager
def open_subject(given: str) -> Iterator[Subject]:
    if is_pack(Path(given)):
        pack = Pack(Path(given))
        note = "Other packs are sized from this one's tensors. Plan its source for exact sizes."
        yield _without_text(standin.from_pack(pack), [note], pack)
        return
    with contextlib.ExitStack() as stack:
        try:
            source = stack.enter_context(open_headers(given))
        except InputError as error:
            subject = _from_config(given, error)
        else:
            calibration, parity = (
                sum(map(len, texts.load_sequences(path, source, most))) for path, most in _TEXTS
            )
            subject = Subject(source, source.notes, calibration, parity)
        yield subject


def _from_config(given: str, error: InputError) -> Subject:
    """A download may have begun, or have left Git LFS pointers, so say why it was passed over."""
    if is_hub_id(given):
        raise error
    location = locate(given)
    if location.format == "gguf" or not os.path.lexists(location.path / CONFIG_FILE):
        raise error
    source, notes = standin.from_config(location.path)
    if any(location.path.glob("*.safetensors")):
        notes.insert(0, f"The weights cannot be converted as they are. {error}")
    return _without_text(source, notes)


def _without_text(source: Source, notes: list[str], pack: Pack | None = None) -> Subject:
    calibration, parity = (
        min(most, path.stat().st_size // _BYTES_PER_TOKEN) for path, most in _TEXTS
    )
    return Subject(source, notes, calibration, parity, pack)
