"""Writes, in the current format, the cases that packs/ has in no format yet.

PYTHONPATH=tests python tests/compatibility/write_packs.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

import ktconvert
import ktrt
import llama_cpp
import tiny_models
from gguf_files import rounded_copy
from ktconvert import archives
from ktformats.manifest import VERSION
from quantized_models import EXPERTS, FORMATS, FP4_FORMATS, rewrite

FOLDER = Path(__file__).parent / "packs" / f"v{VERSION}"
ONE_LAYER = {"num_hidden_layers": 1, "num_local_experts": 3, "num_attention_heads": 2}
ONE_LAYER |= {"num_key_value_heads": 1, "hidden_size": 128, "intermediate_size": 256}
TARGETS = ["amxint4", "amxint4+marlin", "bf16", "kt-int4", "kt-int8", "marlin", "marlin8"]
ROUNDED = ["int4", "awq", "gptq-reordered", "Q4_1", "Q4_K"]


def with_mtp(kind):
    return f"{kind}+mtp" if f"{kind}+mtp" in tiny_models.MTP_KINDS else kind


# The kind, the changes to its config, the form of its source, and the target.
CASES = {with_mtp(kind): (with_mtp(kind), {}, None, "amxint8") for kind in tiny_models.KINDS}
CASES["qwen4_moe"] = "qwen4_moe", {"ple_layer_ids": [], "num_experts": 3}, None, "amxint8"
CASES["kimi_k2"] = "deepseek_v3", {}, "kimi_k2", "amxint8"
CASES |= {target: ("granitemoe", ONE_LAYER, None, target) for target in TARGETS}
CASES |= {f"from-{form}": ("granitemoe", ONE_LAYER, form, "amxint4") for form in ROUNDED}
CASES["from-int4-to-marlin"] = "granitemoe", ONE_LAYER, "int4", "marlin"
# What format 2 added: a report under the checksums, a stretched context, and more defaults.
CASES["settings"] = "qwen3", {"max_position_embeddings": 256}, "settings", "amxint4"
CASES["unreported+mtp"] = "deepseek_v32+mtp", {}, None, "amxint8"
CASES |= {target: ("granitemoe", ONE_LAYER, None, target) for target in ("amxint3", "amxint2")}
CASES["from-nvfp4"] = "granitemoe", ONE_LAYER, "nvfp4", "amxint4"
CASES["from-lookups"] = "granitemoe", ONE_LAYER, "lookups", "amxint4"
LOOKUPS = {"ffn_gate_exps": "MXFP4", "ffn_up_exps": "IQ4_NL", "ffn_down_exps": "IQ4_XS"}
OVERRIDES = {"amxint3": ["*.experts.down=trellis4"]}  # With it, they hold every trellis code.
SETTINGS = {"repetition_penalty": 1.05, "max_new_tokens": 5, "stop_strings": ["b"]}
SETTINGS |= {"sequence_bias": [[[64], 100.0]], "suppress_tokens": [7]}  # 64 is the letter a.


def source_of(model, form, work):
    folder = tiny_models.save(model, work / "tiny")
    if form == "kimi_k2":
        tiny_models.edit_json(folder / "config.json", lambda config: config.update(model_type=form))
    elif form == "settings":
        (folder / "generation_config.json").write_text(json.dumps(SETTINGS))
    elif rounding := (FORMATS | FP4_FORMATS).get(form):
        rewrite(folder, folder := work / form, rounding, EXPERTS)
    elif form:

        def kind_of(name):
            if "_exps" not in name:
                return None
            return GGMLQuantizationType[LOOKUPS[name.split(".")[2]] if form == "lookups" else form]

        return rounded_copy(llama_cpp.convert(folder), work / "tiny.gguf", kind_of)
    return folder


def write(name, kind, changes, form, target, work):
    model, tokens = tiny_models.build(kind, **changes), tiny_models.random_tokens(12)
    source = source_of(model, form, work)
    pack = ktconvert.convert(
        source,
        target,
        work / "pack",
        parity=name in ("amxint4", "settings"),
        overrides=OVERRIDES.get(name, ()),
        allow_high_perplexity=True,
    )
    with ktrt.load(pack, "cpu", kv_cache_dtype="f16") as loaded:
        released, theirs = loaded.logits(tokens), tiny_models.logits(model, tokens)
    print(f"{name}: {np.median(tiny_models.row_errors(released, theirs)):.3f} from transformers")
    logits = {"released": released.astype("f2"), "transformers": theirs.astype("f2")}
    np.savez(FOLDER / f"{name}.npz", tokens=tokens, **logits)
    archives.write(pack, FOLDER / f"{name}.tar.zst", 1, False)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, case in CASES.items():
        if not any(FOLDER.parent.glob(f"v*/{name}.tar.zst")):
            with tempfile.TemporaryDirectory() as work:
                write(name, *case, Path(work))
