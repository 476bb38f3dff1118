"""The probe file: what each stage of the model must give for a few tokens."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import zstandard

from ktformats.errors import InputError
from ktformats.files import MAX_TEXT_BYTES
from ktformats.manifest import PROBE_FILE
from ktformats.reader import Pack


def encode(arrays: Mapping[str, np.ndarray]) -> bytes:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return zstandard.compress(safetensors.numpy.save(contiguous))


def read(pack: Pack) -> dict[str, np.ndarray]:
    try:
        with zstandard.ZstdDecompressor().stream_reader(pack.read_file(PROBE_FILE)) as stream:
            return safetensors.numpy.load(stream.read(MAX_TEXT_BYTES))
    except (zstandard.ZstdError, safetensors.SafetensorError, KeyError) as error:
        raise damaged(pack, str(error)) from None


def damaged(pack: Pack, cause: str) -> InputError:
    return pack.damaged(PROBE_FILE, cause)
