"""A Hugging Face folder: config, tokenizer and safetensors."""

from pathlib import Path

from ktconvert.sources.checkpoint import Checkpoint
from ktconvert.sources.metadata import files_read, read_model, read_text_setup
from ktconvert.sources.safetensors.assembly import assemble, integer_settings, tensor_names
from ktconvert.sources.safetensors.quantization import read_schemes
from ktconvert.sources.safetensors.shards import INDEX_FILE, find_arrays
from ktconvert.sources.wording import listed
from ktrt.models import FAMILIES
from ktrt.models.vision import STORED_PREFIXES


def open_safetensors(folder: Path, mtp: bool = True) -> Checkpoint:
    family, model = read_model(folder, mtp)
    schemes = read_schemes(folder)
    text = read_text_setup(folder)
    arrays = find_arrays(folder)
    names = tensor_names(arrays)
    # Configs are no guide to these two parts: some declare one that is not there, or the reverse.
    marks = model.mtp.projections[0].stored if model.mtp else ()
    mtp = any(way.name in names for way in marks)
    tower = any(name.startswith(STORED_PREFIXES) for name in names)
    _, model = read_model(folder, mtp, tower, integer_settings(arrays, FAMILIES[family].buffers))
    tensors = assemble(arrays, model, schemes)
    files = {array.path for array in arrays.values()}
    files |= {path for path in (*files_read(folder), folder / INDEX_FILE) if path.exists()}
    notes = (*model.notes, *_adapter_notes(folder))
    return Checkpoint(family, model, text, tensors, sorted(files), notes)


def _adapter_notes(folder: Path) -> list[str]:
    if not (found := sorted(path.name for path in folder.glob("adapter_*.*"))):
        return []
    return [
        f"The LoRA adapter beside the weights ({listed(found)}) is not applied: the pack is the "
        "base model. To have it, merge it first, with PEFT's merge_and_unload."
    ]
