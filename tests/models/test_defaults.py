"""The cache type and step size that a model gets where the user names none."""

from types import SimpleNamespace

import pytest
import synthetic

from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt import defaults
from ktrt.loading import start_runner
from ktrt.settings import Settings


@pytest.mark.parametrize(
    ("target", "asked", "expected"),
    [("amxint4", "auto", "int8"), ("amxint8", "auto", "f16"), ("amxint4", "f16", "f16")],
)
def test_only_a_four_bit_pack_gets_an_int8_cache(tiny_pack, target, asked, expected):
    runner, _ = start_runner(Pack(tiny_pack("llama", target)), Settings(kv_cache_dtype=asked))
    assert runner.kv_dtype == expected


@pytest.mark.parametrize(
    ("name", "kernels", "gigabytes", "expected"),
    [
        ("Qwen3-8B", "amx", 64, 512),
        ("Qwen3-235B-A22B-FP8", "avx2", 64, 512),
        ("Qwen3-235B-A22B-FP8", "amx", 64, 2048),  # 128 rows for each of 128 experts, 8 at a time.
        ("DeepSeek-V3", "avx2", 64, 2048),
        ("DeepSeek-V3", "amx", 64, 4096),
        ("DeepSeek-V3", "amx", 4, 1024),
    ],
)
def test_a_step_gives_each_expert_enough_rows(tmp_path, name, kernels, gigabytes, expected):
    model = open_source(str(synthetic.write(name, tmp_path / name, filled=False))).model
    given = SimpleNamespace(nbytes=30 << 30), model, (30 + gigabytes) << 30, kernels
    assert defaults.step_tokens(*given, Settings()) == expected
    assert defaults.step_tokens(*given, Settings(chunked_prefill_size=7)) == 7
