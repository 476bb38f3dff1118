"""One definition of each model family, which the converter and the server both run."""

from typing import Any

from ktformats.errors import InputError
from ktformats.manifest import MANIFEST_FILE
from ktformats.reader import Pack
from ktrt.models import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    gemma4,
    glm4_moe,
    glm5_next,
    glm_ocr,
    gpt_oss,
    granitemoe,
    kimi_linear,
    llama,
    minimax_m2,
    minimax_m3,
    mixtral,
    qwen3,
    qwen3_moe,
    qwen3_next,
    qwen4,
)
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.spellings import normalized, overridden
from ktrt.models.unsupported import refuse_unsupported

# By `model_type`. Of those that share a GGUF architecture, the first that accepts a file has it.
FAMILIES = {
    "deepseek_v3": deepseek_v3.FAMILY,
    "deepseek_v32": deepseek_v32.FAMILY,
    "deepseek_v4": deepseek_v4.FAMILY,
    "gemma4": gemma4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm5_next": glm5_next.FAMILY,
    "glm_moe_dsa": deepseek_v32.GLM,
    "glm_ocr": glm_ocr.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "kimi_k2": deepseek_v3.FAMILY,
    "kimi_linear": kimi_linear.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "minimax_m3_vl": minimax_m3.FAMILY,
    "mixtral": mixtral.FAMILY,
    "llama": llama.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5_moe": qwen3_next.QWEN3_5,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "qwen4_exp": qwen4.FAMILY,
    "qwen4_moe": qwen4.MOE,
}


def build_model(name: object, values: dict[str, Any], where: object) -> Decoder:
    """Builds it from a source's config, in any spelling. `where` names its file in errors."""
    family = _family(name, where)
    given = Config(values, where, defaults=family.defaults)
    given = given.like(values | family.respell(given))
    config = given.like(normalized(given))
    refuse_unsupported(config.aside(), family)
    model = family.build(config)
    model.notes += overridden(given)
    return model


def model_of(pack: Pack) -> Decoder:
    description, where = pack.description, pack.path / MANIFEST_FILE
    family = _family(description.family, where)
    model = family.build(Config(description.config, where, defaults=family.defaults))
    pack.expect_shapes({weight.name: weight.shape for weight in model.weights})
    return model


def _family(name: object, where: object) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(
            f"{where}: the architecture {name!r} is not supported. "
            f"This version runs {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[name]
