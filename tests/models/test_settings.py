"""Each key of config.json gives the logits of transformers, or is refused by name."""

import json
import re
import shutil

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights

import ktconvert
import ktrt
import released_spelling
import tiny_models
from ktconvert.export.spelling import model_config
from ktconvert.sources import open_source
from ktconvert.sources.metadata import read_config, read_model
from ktformats.errors import InputError
from ktrt.backends.reference import ReferenceOps
from ktrt.models import build_model
from tiny_models import KINDS, random_tokens, row_errors

FAMILIES = [kind for kind in KINDS if kind not in ("llama3", "llama-linear")]
TOKENS = random_tokens(80)  # The indexers keep 70.
ABSENT = object()
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

# Keys that some family or loader knows, whether or not this one does.
FOREIGN = [
    {"rope_scaling": YARN},
    {"partial_rotary_factor": 0.5, "rope_parameters": ABSENT, "rope_theta": 70},
    {"rotary_dim": 4, "rope_parameters": ABSENT},
    {"sliding_window": 9},
    {"sliding_window": 9, "use_sliding_window": False},
    {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1},
    {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 3, "layer_types": None},
    {"is_causal": False},
    {"hidden_act": "gelu"},
    {"hidden_act": "swish"},
    {"norm_topk_prob": False},
    {"routed_scaling_factor": 3.0},
    {"n_group": 2, "topk_group": 1},
    {"rope_interleave": False},
    {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}},
]
# All of these must be honoured.
ROPES = [
    {"rope_scaling": YARN},
    {"rope_scaling": YARN | {"rope_theta": 70.0}, "rope_theta": 900},
    {"rope_scaling": YARN, "rope_theta": 70, "rope_parameters": None},
    {"rope_scaling": YARN, "original_max_position_embeddings": 16},
    {"rope_scaling": YARN | {"factor": None}},
    {"rope_scaling": YARN | {"beta_fast": 0, "beta_slow": None, "truncate": None}},
    {"rope_scaling": YARN | {"attn_factor": 0.878}},
    {"rope_scaling": YARN | {"attention_factor": 1.5, "mscale_all_dim": 2.0}},
    {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    {"rope_scaling": {"type": "linear", "factor": 2.0, "mscale_all_dim": 2.0}},
    {"rope_scaling": {"factor": 4.0, "mscale_all_dim": 2.0}},
    {"rope_scaling": {}, "rope_theta": 70},
    {"rope_scaling": tiny_models.LLAMA3_ROPE, "original_max_position_embeddings": 32},
]


class Trial:
    """A model's folder, whose config is changed again and again."""

    def __init__(self, model, folder, place):
        self.model, self.folder = model, shutil.copytree(folder, place / "model")
        self.saved = json.loads((folder / "config.json").read_text())
        self.text = self.saved.get("text_config", self.saved)
        self.weights, self._logits = open_source(str(folder)), {}

    def write(self, changes):
        text = {key: value for key, value in (self.text | changes).items() if value is not ABSENT}
        config = self.saved | {"text_config": text} if "text_config" in self.saved else text
        (self.folder / "config.json").write_text(json.dumps(config))
        return self.folder

    def ours(self):
        """None if the config is that of other weights."""
        model = read_model(self.folder)[1]
        if model.main_weights != self.weights.model.main_weights:
            return None
        if (key := repr(model.config.used)) not in self._logits:
            source = open_source(str(self.folder))
            self._logits[key] = source.model(ReferenceOps(source, [TOKENS])).numpy()
        return self._logits[key]

    def theirs(self):
        """None if transformers cannot run it."""
        try:
            config = transformers.AutoConfig.from_pretrained(self.folder)
            if (key := config.to_json_string(use_diff=False)) not in self._logits:
                with no_init_weights():
                    model = type(self.model)(config)
                model.load_state_dict(self.model.state_dict())
                self._logits[key] = tiny_models.logits(model.eval(), TOKENS)
            return self._logits[key]
        except Exception:
            return None


def perturbations(config):
    idle = r"dtype|token_id|version|architectures|model_type|dropout|cache|initializer|aux|output_"
    for key, value in config.items():
        if re.search(idle, key):
            continue
        yield from ({key: other} for other in (None, ABSENT))
        if isinstance(value, bool):
            yield {key: not value}
        elif isinstance(value, int | float):
            yield {key: value + (1 if isinstance(value, int) else 0.25)}


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_key_is_honoured_or_refused_by_name(tiny, tmp_path, kind):
    trial, wrong, compared = Trial(*tiny(kind), tmp_path), [], 0
    for changes in (*perturbations(trial.text), *FOREIGN):
        trial.write(changes)
        try:
            found = trial.ours()
        except InputError as error:
            named = any(key in str(error) for key in changes)
            if not named and trial.theirs() is not None:
                wrong.append((changes, str(error)))
            continue
        if found is not None and (expected := trial.theirs()) is not None:
            compared += 1
            if row_errors(found, expected).max() > 1e-4:
                wrong.append(changes)
    assert wrong == []
    assert compared > 10


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_next"])
def test_rope_in_every_spelling(tiny, tmp_path, kind):
    trial = Trial(*tiny(kind), tmp_path)
    for changes in ROPES:
        trial.write(changes)
        assert row_errors(trial.ours(), trial.theirs()).max() < 1e-4, changes


def test_a_note_tells_what_rope_scaling_displaces(tiny, tmp_path):
    trial = Trial(*tiny("qwen3"), tmp_path)
    [note] = open_source(str(trial.write({"rope_scaling": YARN}))).notes
    assert "rope_theta is 10000.0 and not 300.0" in note
    assert not open_source(str(trial.write({"rope_scaling": YARN | {"rope_theta": 300}}))).notes


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_absent_key_takes_the_default_of_transformers(kind):
    expected = transformers.AutoConfig.for_model(KINDS[kind][0]).get_text_config()
    expected.allow_global_per_layer_attribute_access = True  # Gemma's window layers have these.
    needed = {"glm_ocr": {"rope_parameters": {"mrope_section": [8, 12, 12]}}}
    needed["glm4_moe"] = {"head_dim": 128}
    needed["gemma4"] = {"hidden_size_per_layer_input": 0}
    needed["qwen4_exp"] = {k: v for k, v in tiny_models.QWEN4.items() if "indexer" in k}
    needed["qwen4_exp"]["indexer_head_dim"] = 256
    family, given = KINDS[kind][0].removesuffix("_text"), needed.get(kind, {})
    used = build_model(family, given, "config.json").config.used
    rope = getattr(expected, "rope_parameters", {})
    for key, value in used.pop("rope_parameters", {}).items():
        assert rope.get("full_attention", rope).get(key, value) == value, key
    for key, value in used.items():
        name = "num_experts" if key == "num_local_experts" and "qwen" in kind else key
        assert key in given or getattr(expected, name, None) in (value, None), key


QWEN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"rope_scaling": QWEN_YARN}, 131072),
        ({"rope_scaling": QWEN_YARN, "max_position_embeddings": 262144}, 262144),
        ({"rope_scaling": QWEN_YARN, "model_max_length": 65536}, 65536),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 81920),
        ({"rope_scaling": tiny_models.LLAMA3_ROPE}, 40960),
    ],
)
def test_the_context_is_the_one_that_the_scaling_gives(tiny, tmp_path, changes, context):
    folder = Trial(*tiny("qwen3"), tmp_path).write({"max_position_embeddings": 40960} | changes)
    pack = ktconvert.convert(folder, "bf16", tmp_path / "pack", parity=False)
    with pytest.raises(InputError, match=f"context of {context}"):
        ktrt.load(pack, max_model_len=context + 1)
    exported = model_config(*read_model(folder))
    factor = 2 if exported["rope_scaling"]["type"] == "linear" else 1  # vLLM's rule.
    assert exported["max_position_embeddings"] * factor == context


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mixtral", {"sliding_window": 1024}),
        ("mixtral", {"sliding_window": 80, "model_max_length": 80}),
        ("llama", {"sliding_window": 4096}),
        ("qwen3", {"sliding_window": 9, "use_sliding_window": False}),
        ("qwen3", {"sliding_window": 9, "use_sliding_window": True, "layer_types": ABSENT}),
        ("qwen3_moe", {"sliding_window": ABSENT, "use_sliding_window": True}),
        ("qwen3_moe", {"sliding_window": None, "use_sliding_window": True}),
        (
            "qwen3",
            {"sliding_window": 1024, "use_sliding_window": True}
            | {"layer_types": ["sliding_attention"] * 2},
        ),
    ],
)
def test_a_window_that_hides_nothing(tiny, tmp_path, kind, changes):
    trial = Trial(*tiny(kind), tmp_path)
    trial.write(changes)
    assert row_errors(trial.ours(), trial.theirs()).max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("mixtral", {"sliding_window": 9, "layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen3", {"sliding_window": 9, "layer_types": ["sliding_attention"] * 2}, "use_sliding"),
        ("granitemoe", {"sliding_window": 1024, "rope_scaling": QWEN_YARN}, "sliding_window"),
        ("llama", {"sliding_window": 9}, "sliding_window"),
        ("llama", {"logit_scale": 2.0}, "logit_scale"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        ("llama", {"rope_parameters": YARN | {"rope_type": "default"}}, "rope_type"),
        ("llama", {"rope_scaling": YARN | {"rope_dim": 8}}, "rope_dim"),
        ("deepseek_v3", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("qwen3_5_moe", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("gemma4", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("glm5_next", {"mhc": False}, "mhc"),
        ("minimax_m3", {"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block"),
    ],
)
def test_what_vllm_would_act_on_is_refused(tiny, tmp_path, kind, changes, name):
    with pytest.raises(InputError, match=name):
        read_model(Trial(*tiny(kind), tmp_path).write(changes))


def damaged(config):
    for key, value in config.items():
        for bad in (-1, 0, 10**12, 1e-40, "x", [None], {"a": 1}):
            yield config | {key: bad}
        if isinstance(value, dict):
            yield from (config | {key: inner} for inner in damaged(value))


@pytest.mark.parametrize(
    "kind", ["gemma4", "qwen4_exp", "deepseek_v4", "kimi_linear", "minimax_m3"]
)
def test_a_bad_value_in_either_spelling_is_idle_or_gives_a_clear_error(tiny, tmp_path, kind):
    config, errors = read_config(released_spelling.copy(tiny(kind)[1], tmp_path / "model")), 0
    for values in damaged(config):
        try:
            build_model(config["model_type"], values, "config.json")
        except InputError:
            errors += 1
    assert errors > 100


def test_indexers_of_layers_that_share_another_are_left_out(tmp_path):
    model = tiny_models.build("glm_moe_dsa", indexer_types=["full"] * 3)
    trial = Trial(model, tiny_models.save(model, tmp_path / "full"), tmp_path)
    source = open_source(str(trial.write({"indexer_types": None, "index_topk_pattern": "FSF"})))
    shared = transformers.AutoModelForCausalLM.from_pretrained(trial.folder, dtype=torch.float32)
    found = source.model(ReferenceOps(source, [TOKENS])).numpy()
    assert row_errors(found, tiny_models.logits(shared, TOKENS)).max() < 1e-4
