"""Sliding-window attention, against transformers, far past the window."""

import json

import numpy as np
import pytest

import ktconvert
import llama_cpp
import tiny_models
from engines import submit
from ktconvert.export.spelling import model_config
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt.backends.reference import ReferenceOps
from ktrt.models import build_model, model_of
from tiny_models import WINDOW_KINDS, random_tokens, row_errors

TOKENS = random_tokens(600)  # Past two segments of the kernel.
# The weights are exact. Keys and values are rounded to float16, and sharp attention magnifies that.
F16_CACHE = 8 * 2**-11


@pytest.mark.parametrize("kind", WINDOW_KINDS)
def test_the_float_backend_at_every_position(tiny, kind):
    model, folder = tiny(kind)
    source, expected = open_source(str(folder)), tiny_models.logits(model, TOKENS)
    assert row_errors(source.model(ReferenceOps(source, [TOKENS])).numpy(), expected).max() < 1e-4
    window = model.config.sliding_window
    wider = tiny_models.build(kind, sliding_window=window + 1)
    assert row_errors(tiny_models.logits(wider, TOKENS), expected)[window:].max() > 10 * F16_CACHE


@pytest.mark.parametrize("kind", WINDOW_KINDS)
def test_a_gguf_takes_its_window_from_the_original_config(tiny, kind):
    model, folder = tiny(kind)
    source = open_source(str(llama_cpp.convert(folder)), str(folder))
    found = source.model(ReferenceOps(source, [TOKENS])).numpy()
    assert row_errors(found, tiny_models.logits(model, TOKENS)).max() < 1e-4


@pytest.mark.parametrize("kind", WINDOW_KINDS)
def test_the_engine_in_fewer_pages_than_the_prompt(load, tmp_path, kind):
    # Every expert is chosen, so that no choice can flip.
    every = {"mixtral-window": 4, "qwen3_moe-window": 6}
    model = tiny_models.build(
        kind, **({"num_experts_per_tok": every[kind]} if kind in every else {})
    )
    folder = tiny_models.save(model, tmp_path / "model")
    pack = ktconvert.convert(folder, "bf16", tmp_path / "pack", parity=False)
    engine = load(pack, max_running_requests=1, chunked_prefill_size=50)
    assert engine._scheduler.cache.groups[1].pool.size <= 5
    found = engine.logits(TOKENS)
    assert row_errors(found, tiny_models.logits(model, TOKENS)).max() < F16_CACHE


@pytest.mark.parametrize("kv_dtype", ["f16", "int8"])
@pytest.mark.parametrize("kind", WINDOW_KINDS)
def test_the_same_bits_however_the_prompt_is_cut(load, tiny_pack, kind, kv_dtype):
    cuts = {"chunked_prefill_size": 600, "threads": 1}, {"chunked_prefill_size": 1}, {}
    whole, *others = (
        load(tiny_pack(kind), kv_cache_dtype=kv_dtype, **cut).logits(TOKENS) for cut in cuts
    )
    assert all(np.array_equal(whole, each) for each in others)


@pytest.mark.parametrize("kind", WINDOW_KINDS)
def test_prefix_reuse_is_exact(load, tiny_pack, kind):
    sizes = {"max_running_requests": 2, "chunked_prefill_size": 64}
    cached = load(tiny_pack(kind), speculative="ngram", speculative_tokens=2, **sizes)
    plain = load(tiny_pack(kind), prefix_cache_size=0)

    def turn(prompt):
        request, wait = submit(cached, prompt, 70, boundaries=[140], logprobs=3)
        reply = wait()
        assert reply == submit(plain, prompt, 70, logprobs=3)[1]()
        return [token.id for token in reply], request.cached_tokens

    first, count = turn(TOKENS)
    assert count == 0
    assert turn(TOKENS + first + TOKENS[:9])[1] == 640
    assert turn(TOKENS[:140] + TOKENS[:200])[1] == 128


@pytest.mark.parametrize("kind", WINDOW_KINDS)
def test_calibration_parity_and_the_exported_config(tiny, tmp_path, short_parity, kind):
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, TOKENS[:200])))
    options = {"calibration": text, "allow_high_perplexity": True}
    pack = ktconvert.convert(tiny(kind)[1], "amxint4", tmp_path / "pack", **options)
    findings = json.loads((pack / "parity.json").read_text())["findings"]
    assert ["perplexity" in finding["message"] for finding in findings] == [True]
    family, model = WINDOW_KINDS[kind][0], model_of(Pack(pack))
    window = tiny(kind)[0].config.sliding_window
    for each in model, build_model(family, model_config(family, model), "exported"):
        assert [s.kind.window for s in each.states] == [window * (family != "qwen3"), window]
