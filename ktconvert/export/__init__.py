"""Writes a marlin pack as a Hugging Face folder in compressed-tensors, for vLLM and SGLang."""

import json
from functools import partial
from pathlib import Path

from ktconvert.export.layout import plan_tensors
from ktconvert.export.schemes import quantization_config
from ktconvert.export.shards import Shards
from ktconvert.export.spelling import SPELLINGS, generation_config, model_config
from ktconvert.sources.metadata import CONFIG_FILE
from ktconvert.sources.safetensors.shards import INDEX_FILE, read_index
from ktconvert.verification import check_sums
from ktformats.destination import replaced_files
from ktformats.errors import InputError
from ktformats.files import read_object
from ktformats.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from ktformats.reader import Pack, refuse_if_failed
from ktformats.staging import Staging, require_room
from ktrt.backends.native.device import usable_threads
from ktrt.chat import Tokenizer
from ktrt.console import notice, size_text
from ktrt.models import model_of

__all__ = ["export"]

_MARK = "exported_from"  # In config.json. Only a folder that has it is ever replaced.
_SETTINGS_FILES = (CONFIG_FILE, "generation_config.json", "tokenizer_config.json")


def export(path: Path, output: Path | None, threads: int | None, replace: bool) -> Path:
    pack, threads = Pack(path), usable_threads(threads)
    description, model = pack.description, model_of(pack)
    if description.family not in SPELLINGS:
        raise InputError(
            f"A {description.family} model cannot be exported yet. Serve it with ktrt."
        )
    layouts = {pack.storage(weight.name).layout for weight in model.main_weights}
    if layouts - {"plain", "panel"} != {"marlin"}:
        raise InputError(
            f"{path} was made with --to {description.target}, and has no codes that "
            "compressed-tensors can hold. Convert its source with --to marlin or marlin8."
        )
    refuse_if_failed(pack.report() or {}, path)
    output = output or Path(f"{path.resolve().name}-compressed-tensors")
    if path.resolve().is_relative_to(output.resolve()):
        raise InputError(f"{output} holds the pack itself. Choose another place with -o.")

    if model.mtp:
        notice("The MTP layer is left out: the pack has it only in the CPU's layout.")
    tensors = plan_tensors(pack, model, SPELLINGS[description.family].names)
    config = model_config(description.family, model) | {_MARK: f"ktconvert {description.target}"}
    if quantization := quantization_config(tensors):
        config["quantization_config"] = quantization
    files, shards = _small_files(pack, config), Shards(tensors)
    names = [*files, *shards.file_names]
    check_destination = partial(replaced_files, output, replace, names, "an export", _own_files)
    check_destination()
    require_room(output, shards.nbytes + sum(map(len, files.values())))
    check_sums(pack, threads)
    with Staging(output) as staging:
        staging.clear()
        (folder := staging.folder / "export").mkdir()
        shards.write(pack, folder, threads)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        staging.publish(folder, check_destination(), CONFIG_FILE)
    notice(f"Wrote {output} ({size_text(shards.nbytes)}).")
    return output


def _own_files(folder: Path) -> set[str]:
    try:
        if not str(read_object(folder / CONFIG_FILE).get(_MARK)).startswith("ktconvert"):
            return set()
        shards = read_index(folder).values()
    except InputError:
        return set()
    return {*_SETTINGS_FILES, TOKENIZER_FILE, TEMPLATE_FILE, INDEX_FILE, *shards}


def _small_files(pack: Pack, config: dict[str, object]) -> dict[str, bytes]:
    special = pack.description.special_tokens
    files = {
        n: pack.read_file(n) for n in (TOKENIZER_FILE, TEMPLATE_FILE) if n in pack.manifest.files
    }
    tokenizer = Tokenizer(pack.read_file(TOKENIZER_FILE).decode(), special)
    ids: dict[str, object] = {}
    for name in ("bos_token", "eos_token", "pad_token"):
        found = tokenizer.encode(special.get(name, ""), add_special_tokens=False)
        ids[f"{name}_id"] = found[0] if len(found) == 1 else None
    generation = ids | generation_config(pack.description.generation)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config["max_position_embeddings"],
        "clean_up_tokenization_spaces": False,
    }
    objects = {
        CONFIG_FILE: config | ids,
        "generation_config.json": generation,
        "tokenizer_config.json": settings | special,
    }
    return files | {name: (json.dumps(o, indent=2) + "\n").encode() for name, o in objects.items()}
