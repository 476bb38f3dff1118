"""`ktconvert plan`, beside real conversions, a loaded server and the released models' figures."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import synthetic

import ktconvert
import llama_cpp
import tiny_models
from ktconvert.forecast import describe, forecast, timing
from ktconvert.planning import fit
from ktconvert.planning.encodings import Choices, plan_files, storages
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt import loading
from ktrt.settings import Settings
from local_hub import REPO
from quantized_models import FORMATS, rewrite

GB = 10**9
QUICK = {"calibration": "none", "parity": False}
measure = timing.measure


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    """Made-up cores, whose kernels take no time until a test says so."""
    seconds = {"first_row": 0, "further_row": 0, "streamed": 0}

    def made_up(_, samples):
        return timing.Timings(GB, {type(each.codec): timing.Product(**seconds) for each in samples})

    monkeypatch.setattr(timing, "measure", made_up)
    return seconds


@pytest.fixture
def released(tmp_path):
    def make(name):
        (folder := tmp_path / "config" / name).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(synthetic.MODELS[name].read_text().splitlines()[0])
        return folder

    return make


def plan(model, **options):
    return forecast(str(model), **{"vram": "0"} | options)


def config_of(source, tmp_path):
    (folder := tmp_path / "bare").mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


def tensor_bytes(pack):
    files = (file for file in pack.glob("*.safetensors") if "probe" not in file.name)
    return sum(file.stat().st_size for file in files)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("granitemoe", "amxint8"),
        ("qwen3_moe", "amxint4"),
        ("mixtral", "amxint2"),
        ("minimax_m2", "amxint4+marlin"),
    ],
)
def test_each_kind_of_model_gives_the_size_of_the_real_pack(
    tiny, tiny_pack, tmp_path, kind, target
):
    source, pack = tiny(kind)[1], tiny_pack(kind, target)
    given = source, config_of(source, tmp_path), tmp_path / "bare/config.json", pack
    assert {plan(each, target=target)["pack_bytes"] for each in given} == {tensor_bytes(pack)}
    own = plan(pack)
    assert (own["pack_bytes"], own["target"]) == (tensor_bytes(pack), target)
    assert own["conversion"] is None


def test_a_gguf_gives_the_size_of_its_pack(tiny, tmp_path):
    file = llama_cpp.convert(tiny("granitemoe")[1])
    pack = ktconvert.convert(file, "amxint8", tmp_path / "pack", **QUICK)
    assert plan(file)["pack_bytes"] == tensor_bytes(pack)


def test_a_hub_model_is_planned_without_its_weights(source, tiny_pack, local_hub):
    local_hub.push({file.name: file.read_bytes() for file in source.iterdir()})
    assert plan(REPO)["pack_bytes"] == tensor_bytes(tiny_pack())
    assert "config.json" in local_hub.downloaded
    assert not [name for name in local_hub.downloaded if name.endswith("safetensors")]


@pytest.mark.parametrize("name", list(FORMATS))
def test_a_quantized_config_gives_the_size_of_its_pack(tmp_path, name):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 4, "head_dim": 64}
    floats = tiny_models.save(tiny_models.build("qwen3_moe", **sizes), tmp_path / "floats")
    rewrite(floats, source := tmp_path / "rounded", FORMATS[name], re.compile(r".*experts\..*"))
    pack = ktconvert.convert(source, "amxint4", tmp_path / "pack", **QUICK)
    facts = plan(config_of(source, tmp_path), target="amxint4")
    assert facts["pack_bytes"] == tensor_bytes(pack)


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "GLM-4.5", "Kimi-K2.5", "Qwen3-Next-80B-A3B"])
def test_a_released_config_gives_what_its_tensors_give(released, tmp_path, name):
    source = open_source(str(synthetic.write(name, tmp_path / name, filled=False)))
    expected = sum(
        each.nbytes for each in storages(plan_files(source, Choices("amxint4"))).values()
    )
    facts = plan(released(name), target="amxint4")
    assert facts["pack_bytes"] == pytest.approx(expected, rel=1e-3)
    assert facts["model"]["source_bytes"] == pytest.approx(source.nbytes, rel=0.01)
    assert ("MTP" in "".join(facts["notes"])) == bool(source.model.mtp)


@pytest.mark.parametrize(
    ("kind", "target", "ram"),
    [
        ("llama", "amxint8", 3 * GB),
        ("llama", "amxint4", GB),
        ("qwen3_next", "amxint8", GB),
        ("glm4_moe+mtp", "amxint8", 4 * GB),
    ],
)
def test_the_context_is_that_of_a_loaded_server(tmp_path, monkeypatch, kind, target, ram):
    context = 1 << 22
    changes = {"max_position_embeddings": context, "head_dim": 64}
    source = tiny_models.save(tiny_models.build(kind, **changes), tmp_path / "model")
    pack = ktconvert.convert(source, target, tmp_path / "pack", **QUICK)
    monkeypatch.setattr(loading, "usable_memory", lambda: ram)
    engine = loading.start_engine(Pack(pack), Settings("cpu", 1))
    engine.close()
    assert engine.max_model_len < context
    for given in (source, pack):
        facts = plan(given, target=target, ram=ram)
        assert facts["max_context"] == engine.max_model_len
        assert facts["kv_cache_dtype"] == engine.runner.kv_dtype


def test_the_most_accurate_pack_that_fits_is_chosen(released):
    """docs/performance.md has DeepSeek-V3 as 672 GB of amxint8, or 364 GB of amxint4."""
    folder = released("DeepSeek-V3")
    roomy, tight, hopeless = (plan(folder, ram=ram * GB) for ram in (768, 420, 64))
    assert (roomy["target"], roomy["fits"], roomy["max_context"]) == ("amxint8", True, 163840)
    fitting = {each["target"]: each["fits"] for each in tight["packs"]}
    assert (fitting["amxint8"], fitting["amxint4"], tight["fits"]) == (False, True, True)
    assert 364 * GB < tight["pack_bytes"] < 420 * GB
    assert not any(each["fits"] or each["recommended"] for each in hopeless["packs"])
    assert hopeless["pack_bytes"] == min(each["pack_bytes"] for each in hopeless["packs"])
    asked = plan(folder, ram=420 * GB, target="amxint8")
    assert (asked["target"], asked["fits"]) == ("amxint8", False)


def test_the_largest_size_that_fits_is_offered(released):
    facts = plan(folder := released("GLM-4.5"), ram=192 * GB)
    fitting = {each["target"]: each["fits"] for each in facts["packs"]}
    assert fitting == {"amxint8": False, "amxint4": False} | dict.fromkeys(
        ("sized", "amxint3", "amxint2"), True
    )
    assert facts["target"] == "sized"
    assert 0.99 * facts["size"] < facts["pack_bytes"] <= facts["size"]
    assert f"> --size {facts['size'] // GB}GB" in describe(facts)
    assert not plan(folder, ram=192 * GB, size=facts["size"] + 2 * GB)["fits"]


def test_a_size_gives_the_pack_that_is_converted(tiny, command, tmp_path):
    source, flags = tiny("llama")[1], ["--size", "800KB"]
    command("ktconvert", source, *flags, "--calibration", "none", "--parity", "off", "-o", "pack")
    facts = json.loads(command("ktconvert", "plan", source, *flags, "--vram", 0, "--json").out)
    assert facts["pack_bytes"] == tensor_bytes(tmp_path / "pack") < 800_000


def test_a_four_bit_source_is_not_widened(released):
    assert plan(released("Kimi-K2.5"), ram=2000 * GB)["target"] == "amxint4"


def test_a_pack_fits_only_beside_its_context(released):
    """GLM-4.5 keeps 8 heads of 128 keys and values in each of 92 layers: 12.3 GB for 32k tokens."""
    size = plan(folder := released("GLM-4.5"), target="amxint8")["pack_bytes"]
    assert not plan(folder, target="amxint8", ram=size + 12 * GB)["fits"]
    assert plan(folder, target="amxint8", ram=size + 40 * GB)["fits"]


def test_the_largest_pack_is_where_fitting_ends(tiny):
    source = open_source(str(tiny("granitemoe")[1]))
    held, machine = storages(plan_files(source, Choices("amxint8"))), fit.Machine(4 * GB, 2)
    small = fit.PlannedPack(held, 10**6)
    largest = fit.Serving(source.model, small, machine).largest_pack()
    assert 3 * GB < largest < 4 * GB
    packs = (fit.PlannedPack(held, size) for size in (largest, largest + 1))
    assert [fit.Serving(source.model, pack, machine).fits for pack in packs] == [True, False]
    assert fit.Serving(source.model, small, fit.Machine(10**6, 2)).largest_pack() == 0


@pytest.mark.parametrize(("target", "gigabytes"), [("amxint8", 36.6), ("amxint4", 27.1)])
def test_decode_is_bound_by_the_bytes_that_a_token_reads(released, target, gigabytes):
    """The bytes are those of docs/performance.md, and the kernels reach 80% of the bandwidth."""
    facts = plan(released("DeepSeek-V3"), target=target, bandwidth="10GB/s")
    assert facts["decode_tokens_per_second"] == pytest.approx(8 / gigabytes, rel=0.02)


def test_few_cores_are_bound_by_their_kernels(released, cores):
    """A token of DeepSeek-V3 meets 36.6 billion weights, and 35.5 billion in a prompt."""
    cores.update(first_row=1e-9, further_row=1e-9)
    facts = plan(released("DeepSeek-V3"), cores=4, bandwidth="500GB")
    assert facts["decode_tokens_per_second"] == pytest.approx(4 / 36.6, rel=0.03)
    assert 0.7 < facts["prefill_tokens_per_second"] / (4 / 35.5) < 1


def test_a_long_context_costs_its_cache_unless_attention_is_sparse(released):
    def extra_gigabytes(name):
        facts = plan(released(name), target="amxint8", ram=1000 * GB, bandwidth="10GB")
        rates = facts["long_context_decode_tokens_per_second"], facts["decode_tokens_per_second"]
        return 8 * (1 / rates[0] - 1 / rates[1])

    assert extra_gigabytes("GLM-4.5") == pytest.approx(32768 * 92 * 4096 / GB, rel=0.01)
    sparse = 61 * 2 * (2048 * 576 + 32768 * 128) / GB
    assert extra_gigabytes("DeepSeek-V3.2") == pytest.approx(sparse, rel=0.02)


@pytest.mark.parametrize("target", ["amxint4", "marlin", "bf16"])
def test_the_real_kernels_are_timed(tiny, monkeypatch, target):
    monkeypatch.setattr(timing, "measure", measure)
    facts = plan(tiny("deepseek_v32")[1], target=target, cores=1)
    assert facts["machine"]["read_rate_is"] == "measured"
    for pack in facts["packs"]:
        assert pack["decode_tokens_per_second"] > 0 < pack["prefill_tokens_per_second"]


def test_the_command_states_its_assumptions(command, released):
    arguments = "ktconvert", "plan", released("GLM-4.5"), "--ram", "512GB", "--cores", 4096
    text = " ".join(command(*arguments, "--vram", "24GB").out.split())
    for words in ("> amxint8 357", "are estimates", "500 GB/s, by assumption", "GPU is assumed"):
        assert words in text
    facts = json.loads(command(*arguments, "--vram", 0, "--json").out)
    assert (facts["fits"], facts["max_context"], facts["gpu"]) == (True, 131072, None)


def test_a_download_that_has_begun_is_planned_from_its_config(source, tiny_pack):
    (weights := source / "model.safetensors").write_bytes(weights.read_bytes()[:1000])
    facts = plan(source)
    assert facts["pack_bytes"] == tensor_bytes(tiny_pack())
    assert "model.safetensors" in facts["notes"][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ram", "192"], ["--ram", "192GB"]),
        (["--vram", "24"], ["--vram", "24GB"]),
        (["--vram", "lots"], ["--vram", "not a size"]),
        (["--bandwidth", "0"], ["--bandwidth", "not a size"]),
        (["--size", "2KB"], ["No pack", "at least"]),
        (["--to", "q4"], ["'q4' is unknown", "amxint4"]),
        (["--to", "amxint4", "--size", "1GB"], ["--to or --size"]),
    ],
)
def test_bad_flags_are_refused(refused, source, flags, words):
    refused(["ktconvert", "plan", source, *flags], *words)


def test_bad_models_are_refused(refused, tmp_path):
    (folder := tmp_path / "model").mkdir()
    refused(["ktconvert", "plan", tmp_path / "absent"], "does not exist")
    refused(["ktconvert", "plan", folder], "config.json is missing")
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    refused(["ktconvert", "plan", folder], "'gpt2' is not supported")


def test_planning_for_a_cpu_does_not_import_torch(source):
    code = "import sys, ktconvert.forecast as f; f.forecast(sys.argv[1], vram='0'); "
    code += "print({'torch', 'ktconvert.conversion'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, source], text=True) == "set()\n"
