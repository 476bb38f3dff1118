"""The small files of a Hugging Face folder: config, generation settings, tokenizer, template."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import processors

from ktconvert.sources.generation import GENERATION_FILE, end_tokens, in_config, kept_generation
from ktconvert.sources.tiktoken import tokenizer_from_ranks
from ktformats.errors import InputError
from ktformats.files import read_object, read_text
from ktrt.chat import ChatTemplate, Tokenizer
from ktrt.models import FAMILIES, build_model
from ktrt.models.decoder import Decoder
from ktrt.models.mtp import HAS_MTP

# Templates may write today's date. That would change the calibration text, and so the weights, each
# day, and a conversion could not be resumed after midnight.
TEMPLATE_DATE = "2026-12-29"
CONFIG_FILE = "config.json"
GPTQ_FILE = "quantize_config.json"
MODELOPT_FILE = "hf_quant_config.json"
IMAGE_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
_READ_FILES = (
    CONFIG_FILE,
    GPTQ_FILE,
    MODELOPT_FILE,
    IMAGE_FILE,
    PROCESSOR_FILE,
    GENERATION_FILE,
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
METADATA_FILES = (*_READ_FILES, "adapter_config.json")  # The last is only for a notice.


@dataclass(frozen=True)
class TextSetup:
    tokenizer_json: str
    special_tokens: dict[str, str]
    template_source: str | None
    generation: dict[str, Any]
    tokenizer: Tokenizer
    template: ChatTemplate | None


def files_read(folder: Path) -> list[Path]:
    return [folder / name for name in _READ_FILES if (folder / name).exists()]


def read_config(folder: Path) -> dict[str, Any]:
    """The text model's settings, also where they are wrapped with those of a vision tower."""
    path = folder / CONFIG_FILE
    if not os.path.lexists(path):
        raise InputError(
            f"{path} is missing. Give a Hugging Face model folder: its config and safetensors."
        )
    outer = read_object(path)
    if (inner := outer.get("text_config")) is None:  # The text model may be saved by itself.
        family = str(outer.get("model_type")).removesuffix("_text")
        return outer | {"model_type": family} if family in FAMILIES else outer
    if not isinstance(inner, dict):
        raise InputError(f"{path}: text_config must be an object. Restore or fix it.")
    shared = ["tie_word_embeddings", "quantization_config", "compression_config"]
    shared += ["vision_config", "image_token_id"]
    family = str(inner.get("model_type")).removesuffix("_text")
    if family == "glm_ocr" and inner.get("tie_word_embeddings"):  # Either level ties it.
        shared.remove("tie_word_embeddings")
    return {
        **in_config(outer),
        **inner,
        **{key: outer[key] for key in shared if outer.get(key) not in (None, {})},
        "model_type": family if family in FAMILIES else outer.get("model_type"),
        "eos_token_id": end_tokens(inner) + end_tokens(outer),
    }


def read_model(
    folder: Path, mtp: bool = False, tower: bool = False, stored: dict[str, Any] | None = None
) -> tuple[str, Decoder]:
    """The family's name, and its definition for this config, with these parts if it knows them.

    `stored` has the settings that the checkpoint keeps in tensors.
    """
    config = read_config(folder) | (stored or {})
    config[HAS_MTP] = mtp
    family = FAMILIES.get(str(config.get("model_type")))
    if tower and config.get("vision_config") and family and family.has_tower:
        config["image_processor"] = _image_settings(folder)
    else:
        config.pop("vision_config", None)
    model = build_model(config.get("model_type"), config, folder / CONFIG_FILE)
    if not FAMILIES[config["model_type"]].partial_rope:  # vLLM obeys it, and transformers does not.
        model.config.rope().require("partial_rotary_factor", 1.0)
    return config["model_type"], model


def _image_settings(folder: Path) -> Any:
    if (nested := _optional(folder / PROCESSOR_FILE).get("image_processor")) is not None:
        return nested
    if not os.path.lexists(folder / IMAGE_FILE):
        raise InputError(
            f"{folder / IMAGE_FILE} is missing. It says how the vision tower wants its images: "
            "download it."
        )
    return read_object(folder / IMAGE_FILE)


def read_text_setup(folder: Path) -> TextSetup:
    config = read_config(folder)
    settings = _optional(folder / "tokenizer_config.json")
    tokenizer_json = _tokenizer_json(folder, settings)
    special = _special_tokens(_optional(folder / "special_tokens_map.json"))
    special |= _special_tokens(settings)
    tokenizer = Tokenizer(tokenizer_json, special)
    if config.get("model_type") == "gemma4" and not tokenizer.encode(""):
        # The chat model's file leaves its BOS to the template, but plain prompts need it too.
        tokenizer_json = _with_bos(tokenizer_json, special.get("bos_token", ""))
        tokenizer = Tokenizer(tokenizer_json, special)
    source = _template_source(folder, settings)
    if source is None:
        source = family_template(str(config.get("model_type")))
    template = None if source is None else ChatTemplate(source, special, TEMPLATE_DATE)
    end = tokenizer.encode(special.get("eos_token", ""), add_special_tokens=False)
    saved, path = saved_generation(folder)
    generation = kept_generation(saved, (end if len(end) == 1 else []) + end_tokens(config), path)
    return TextSetup(tokenizer_json, special, source, generation, tokenizer, template)


def saved_generation(folder: Path) -> tuple[dict[str, Any], Path]:
    """Gives the model's generation settings, and the file that they are in."""
    if os.path.lexists(path := folder / GENERATION_FILE):
        return read_object(path), path
    return in_config(read_config(folder)), folder / CONFIG_FILE


def _optional(path: Path) -> dict[str, Any]:
    """A link that leads nowhere, as in a copy of the hub's cache, is an error."""
    return read_object(path) if os.path.lexists(path) else {}


def _tokenizer_json(folder: Path, settings: dict[str, Any]) -> str:
    if (folder / "tokenizer.json").exists():
        return read_text(folder / "tokenizer.json")
    if os.path.lexists(folder / "tiktoken.model"):
        return tokenizer_from_ranks(folder / "tiktoken.model", settings)
    raise InputError(
        f"{folder / 'tokenizer.json'} is missing. Download it, or write it with transformers: "
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
    )


def _with_bos(tokenizer_json: str, bos: str) -> str:
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    if (token := tokenizer.token_to_id(bos)) is None:
        return tokenizer_json
    bos_first = {"id": "bos", "ids": [token], "tokens": [bos]}
    tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos_first])
    return str(tokenizer.to_str())


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """A token is saved as its text, or as an object that holds it."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if os.path.lexists(folder / "chat_template.jinja"):
        return read_text(folder / "chat_template.jinja")
    path, saved = folder / "tokenizer_config.json", settings.get("chat_template")
    if saved is None:
        path = folder / "chat_template.json"
        saved = _optional(path).get("chat_template")
    for candidate in saved if isinstance(saved, list) else []:
        match candidate:
            case {"name": "default", "template": str(source)}:
                return source
    if saved is None or isinstance(saved, str):
        return saved
    raise InputError(
        f"{path} has no default chat_template. Save one as chat_template.jinja beside it."
    )


def family_template(name: str) -> str | None:
    family = FAMILIES.get(name)
    return read_text(family.chat_template) if family and family.chat_template else None
