"""A model's generation settings become its defaults, or are refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import ktconvert
import ktrt
import llama_cpp
from gguf_files import TOKENS, refusal, write
from ktconvert.export.spelling import generation_config
from ktconvert.sources import open_source
from ktrt.engine.logits import Penalties
from ktrt.engine.request import Sampling, generation_defaults
from ktrt.inference.options import Options
from tiny_models import edit_json


def with_settings(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def kept(path, config=None):
    return open_source(str(path), config).text.generation


def test_a_reply_has_the_repetition_penalty_of_its_model(tiny, tmp_path):
    model, usual = tiny("llama")
    folder = shutil.copytree(usual, tmp_path / "model")
    with_settings(folder, {"do_sample": False, "repetition_penalty": 1.5})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("the penalty counts the prompt", return_tensors="pt").input_ids

    def expected(penalty):
        tokens = model.generate(prompt, max_new_tokens=30, repetition_penalty=penalty)
        return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)

    with ktrt.load(ktconvert.convert(folder, "bf16", tmp_path / "pack", parity=False)) as served:
        found = "".join(served.generate(tokenizer.decode(prompt[0]), 30))
    assert found == expected(1.5) != expected(1.0)


@pytest.mark.parametrize("seed", range(5))
def test_biases_and_bans_are_those_of_transformers(tiny, source, seed):
    noise = np.random.default_rng(seed)
    runs = [noise.integers(1, 5, size=size).tolist() for size in (1, 2, 2, 3, 2, 3)]
    settings = {
        "sequence_bias": [[run, float(noise.normal())] for run in runs[:2] + runs[3:4]],
        "bad_words_ids": [*runs[4:], [256], [9]],
        "suppress_tokens": [7, 5000],
        "begin_suppress_tokens": [8],
        "min_new_tokens": 3,
        "repetition_penalty": 1.3,
        "eos_token_id": 256,
    }
    model, prompt = tiny("granitemoe")[0], torch.tensor(noise.integers(1, 5, size=(1, 4)))
    config = transformers.GenerationConfig(**settings)
    model._prepare_special_tokens(config, device="cpu")
    oracle = model._get_logits_processor(config, 4, device="cpu")
    sampling, _ = generation_defaults(kept(with_settings(source, settings)), source)
    penalties, tokens = Penalties(sampling, prompt[0].tolist()), prompt
    for token in noise.integers(1, 6, size=40).tolist():
        row = noise.standard_normal(261, np.float32)
        expected = oracle(tokens, torch.tensor(row)[None])[0].numpy()
        penalties.apply(row)
        assert np.allclose(np.maximum(row, -1e6), np.maximum(expected, -1e6), atol=1e-6)
        penalties.count(token)
        tokens = torch.cat([tokens, torch.tensor([[token]])], dim=1)


@pytest.mark.parametrize(("window", "seen"), [(-1, [0, 1, 2]), (2, [1, 2]), (0, [])])
def test_llama_cpps_window_of_the_penalty(window, seen):
    penalties = Penalties(Sampling(repetition_penalty=2, penalty_last_n=window), [0, 1])
    penalties.count(2)
    penalties.apply(row := np.ones(4, np.float32))
    assert np.flatnonzero(row == 0.5).tolist() == seen


def test_a_requests_neutral_value_overrides_the_models(source):
    settings = {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0.5}
    defaults, _ = generation_defaults(kept(with_settings(source, settings)), source)
    neutral = dict.fromkeys(settings, 0) | {"repetition_penalty": 1}
    for asked, expected in (({}, settings), (neutral, neutral)):
        sampling = Options(sampling=asked).params(defaults)
        assert {key: getattr(sampling, key) for key in settings} == expected


def test_every_key_of_transformers_is_kept_refused_or_without_effect(source):
    idle = """
        max_length early_stopping length_penalty diversity_penalty num_beam_groups do_sample
        renormalize_logits remove_invalid_values low_memory use_mtp speculation_type
        prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind prefill_chunk_size
        pad_token_id bos_token_id decoder_start_token_id return_dict_in_generate
    """.split()  # noqa: SIM905
    parts = ("cache", "assistant", "output_", "compile", "batching", "version", "_from", "_commit")
    usual = kept(source)
    for key in transformers.GenerationConfig().to_dict():
        if key in idle or any(part in key for part in parts):
            assert kept(with_settings(source, {key: 2})) == usual
        else:
            refusal(with_settings(source, {key: {"some": "value"}}), key)


def test_the_defaults_that_transformers_4_wrote_out_change_nothing(source):
    written, usual = transformers.GenerationConfig._get_default_generation_params(), kept(source)
    found = kept(with_settings(source, written | {"do_sample": True}))
    assert found == usual | {"temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", lambda config: config.update(written, temperature=0.3))
    assert kept(source) == usual | {"temperature": 0.3, "top_p": 1, "repetition_penalty": 1}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("typical_p", 1.5),
        ("mirostat", 3),
        ("eta_cutoff", 0.1),
        ("repetition_penalty", 0),
        ("bad_words_ids", [[]]),
        ("sequence_bias", [[[1], float("nan")]]),
        ("stop_strings", ["x"] * 65),
    ],
)
def test_a_setting_that_cannot_be_kept(source, key, value):
    refusal(with_settings(source, {key: value}), source, key)


def test_llama_cpps_converter_carries_the_settings_over(source):
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    path = llama_cpp.convert(with_settings(source, settings))
    assert kept(path) == settings | {"eos_token_id": [256]}
    assert kept(path, with_settings(source, {"top_k": 5}))["top_k"] == 5
    for name in ("generation_config.json", "tokenizer.json"):
        (source / name).unlink()
        assert kept(path, source) == kept(path)
    assert kept(path, with_settings(source, {"top_k": 5})) == kept(path) | {"top_k": 5}


def test_llama_cpps_samplers_are_kept(source):
    settings = {"mirostat": 2, "mirostat_tau": 4.0, "mirostat_eta": 0.25}
    settings |= {"xtc_probability": 0.5, "xtc_threshold": 0.125}
    path = llama_cpp.convert(with_settings(source, settings))
    assert generation_defaults(kept(path), path)[0] == Sampling(**settings, eos_token_id=[256])
    settings |= {"typical_p": 0.9, "top_n_sigma": 1.5, "dry_multiplier": 0.8, "dynatemp_range": 1}
    assert kept(with_settings(source, settings)) == settings | {"eos_token_id": [256]}


def test_another_order_of_samplers_is_refused_until_a_config_turns_it_off(source):
    path = llama_cpp.convert(with_settings(source, {"sequence": "top_p;top_k"}))
    refusal(path, path, "sequence", "--config")
    assert kept(path, with_settings(source, {"sequence": None})) == {"eos_token_id": [256]}


def test_a_ggufs_suppressed_tokens_and_glms_ends(tmp_path):
    keys = {"tokens": [*TOKENS, "<|observation|>"], "token_type": [1] * 257 + [3, 3]}
    keys = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"suppress_tokens": [5]}).items()}
    keys |= {"general.sampling.mirostat": 0, "general.sampling.mirostat_tau": 5.0}
    for pre, ends in (("gpt-2", [257]), ("glm4", [257, 258])):
        path = write(tmp_path / "model.gguf", keys | {"tokenizer.ggml.pre": pre})
        assert kept(path) == {"suppress_tokens": [5], "mirostat_tau": 5, "eos_token_id": ends}


@pytest.mark.parametrize("sampled", [True, False])
def test_an_exports_settings_are_the_sources(source, sampled):
    settings = {"repetition_penalty": 1.05, "max_new_tokens": 9, "stop_strings": ["x"]}
    settings |= {"do_sample": sampled, "eos_token_id": [256], "sequence_bias": [[[3], 2.0]]}
    exported = generation_config(kept(with_settings(source, settings)))
    assert exported == settings
    transformers.GenerationConfig(**exported).validate(strict=True)


def test_a_models_length_and_stops_hold_until_a_request_gives_its_own(source, tmp_path):
    settings = {"do_sample": False, "max_new_tokens": 7, "stop_strings": "aaa"}
    settings |= {"sequence_bias": [[[64], 100.0]], "repetition_penalty": 100.0}  # 64 is a.
    pack = ktconvert.convert(with_settings(source, settings), "bf16", tmp_path / "p", parity=False)
    with ktrt.load(pack) as model:

        def reply(**options):
            return "".join(model.generate("x", **options))

        assert reply(repetition_penalty=1) == ""
        assert reply(repetition_penalty=1, stop=[]) == "a" * 7
        assert reply(repetition_penalty=1, stop=[], max_tokens=9) == "a" * 9
        assert reply(stop=[]) != "a" * 7
