"""Packing the MTP layer and the vision tower, and coping where one is missing or wrong."""

import json
import shutil

import numpy as np
import pytest
import torch

import ktconvert
import llama_cpp
import mtp_layers
import spec_reader
import tiny_models
from gguf_files import all_weights, rounded_copy
from ktconvert.sources import open_source
from ktconvert.targets import TARGETS
from ktformats.reader import Pack
from tiny_models import edit_json, edit_tensors

OCR, MOE = "glm_ocr+mtp", "glm4_moe+mtp"
PLAINLY = ["--calibration", "none", "--parity", "off", "-o", "pack"]


@pytest.fixture
def ocr(tiny, tmp_path):
    return shutil.copytree(tiny(OCR)[1], tmp_path / "model")


@pytest.fixture
def ggufs(tiny):
    return llama_cpp.convert(tiny(OCR)[1]), llama_cpp.convert(tiny(OCR)[1], "--mmproj")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """As KTransformers needs."""
    model = tiny_models.build(MOE, hidden_size=128, moe_intermediate_size=128, n_routed_experts=8)
    return model, tiny_models.save(model, tmp_path_factory.mktemp("wide") / "model")


def error_of(pack, name, expected):
    expected = (
        expected.detach().flatten(1).numpy() if expected.ndim > 3 else expected.detach().numpy()
    )
    return np.linalg.norm(spec_reader.weights(pack, name) - expected) / np.linalg.norm(expected)


def parts_of(command, path):
    facts = json.loads(command("ktconvert", "inspect", path, "--json").out)
    return facts["mtp"], facts["vision"]


# Uniform rounding is off by step / √12, for rows that peak within 4 sigma and groups within 3.
LIMITS = {"bf16": 0, "int8": 4 / 127 / 12**0.5, "int4": 3 / 7 / 12**0.5}
LIMITS |= {"trellis3": 0.03454**0.5, "trellis2": 0.1175**0.5}  # The best scalar levels' errors.


@pytest.mark.parametrize("target", TARGETS)
def test_the_mtp_layer_is_in_the_cpus_layout_for_each_target(wide, tmp_path, target):
    (model, folder), nodes = wide, 1 if target.startswith("kt") else None
    pack = ktconvert.convert(
        folder, target, tmp_path / "pack", calibration="none", parity=False, numa_nodes=nodes
    )
    named = {"bf16": "bf16", "marlin": "int4", "amxint3": "trellis3", "amxint2": "trellis2"}
    experts = named.get(target, "int4" if "4" in target else "int8")
    for name, encoding, expected in (
        ("mtp.projection", "bf16" if target == "bf16" else "int8", model.mtp.eh_proj.weight),
        ("mtp.experts.down", experts, model.mtp.body.layers[0].mlp.experts.down_proj),
    ):
        entry = spec_reader.entry_of(pack, name)
        assert (entry["file"], entry["encoding"]) == ("mtp.safetensors", encoding)
        assert entry["layout"] == ("panel" if target == "bf16" else "tile")
        assert error_of(pack, name, expected) <= LIMITS[encoding]


@pytest.mark.parametrize("target", ["amxint4+marlin", "marlin", "bf16"])
def test_the_tower_is_int8_unless_the_target_is_bf16(tiny, tiny_pack, target):
    pack, tower = tiny_pack(OCR, target), tiny(OCR)[0].model.visual
    for name, expected in (
        ("vision.patches", tower.patch_embed.proj.weight),
        ("vision.layers.1.attention.k", tower.blocks[1].attn.qkv.weight[48:96]),
        ("vision.merger.downsample", tower.downsample.weight),
    ):
        entry = spec_reader.entry_of(pack, name)
        form = ("bf16", "panel") if target == "bf16" else ("int8", "tile")
        assert (entry["encoding"], entry["layout"], entry["file"]) == (*form, "vision.safetensors")
        assert error_of(pack, name, expected) <= LIMITS[entry["encoding"]]


def test_calibration_fits_the_mtp_layer_to_the_inputs_that_transformers_gives_it(tiny, tmp_path):
    model, folder = tiny(OCR)
    (text := tmp_path / "text.txt").write_text("the cat sat on the mat, and " * 25)
    tokens = torch.tensor([open_source(str(folder)).text.tokenizer.encode(text.read_text())[:512]])
    modules = {"projection": model.mtp.eh_proj, "mlp.down": model.mtp.body.layers[0].mlp.down_proj}
    inputs = {}
    hooks = [m.register_forward_pre_hook(inputs.__setitem__) for m in modules.values()]
    with torch.no_grad():
        mtp_layers.training_logits(model, tokens)
    for hook in hooks:
        hook.remove()

    def errors(calibration):
        options = {"parity": False, "force": True, "overrides": ["mtp.projection=int4"]}
        pack = ktconvert.convert(
            folder, "amxint4", tmp_path / "p", calibration=calibration, **options
        )
        for name, module in modules.items():
            wrong = spec_reader.weights(pack, f"mtp.{name}") - module.weight.detach().numpy()
            yield np.linalg.norm(inputs[module][0][0].numpy() @ wrong.T)

    assert (np.array(list(errors(text))) < 0.7 * np.array(list(errors("none")))).all()


def test_only_the_gguf_that_has_the_layer_gives_it(command, tiny):
    folder = tiny(MOE)[1]
    assert parts_of(command, llama_cpp.convert(folder)) == (True, False)
    outcome = command(
        "ktconvert",
        llama_cpp.convert(folder, "--no-mtp"),
        "--config",
        folder,
        "--to",
        "bf16",
        *PLAINLY,
    )
    assert "has no MTP layer, so the pack cannot run --speculative mtp" in outcome.err
    assert parts_of(command, "pack") == (False, False)


def test_experts_from_a_source_that_lacks_the_layer_or_alone_has_it(
    command, tiny, tiny_pack, tmp_path
):
    whole, plain = tiny(MOE)[1], tiny("glm4_moe")[1]
    for main, other, kind, words in (
        (whole, plain, MOE, "glm4_moe has no MTP layer, so all of that comes from glm4_moe+mtp"),
        (plain, whole, "glm4_moe", "cannot run --speculative mtp"),
    ):
        outcome = command(
            "ktconvert", main, "--experts-from", other, "--to", "amxint8", "--force", *PLAINLY
        )
        assert words in outcome.err
        assert Pack(tmp_path / "pack").manifest.tensors == Pack(tiny_pack(kind)).manifest.tensors


def test_experts_from_a_source_that_has_the_layer(tiny, ocr):
    name = "model.language_model.layers.2.mlp.down_proj.weight"
    edit_tensors(ocr, lambda tensors: tensors[name].fill_(2))
    source = open_source(str(tiny(OCR)[1]))
    source.take_experts_from(open_source(str(ocr)))
    assert (source.read(source.model.mtp.layer.sublayers[1].block.gated.down) == 2).all()


def test_verify_says_what_only_one_side_has(command, tiny, tiny_pack, tmp_path, short_parity):
    plain, whole = llama_cpp.convert(tiny("glm_ocr")[1]), tiny(OCR)[1]
    flags = ["--allow-high-perplexity", "--report"]
    outcome = command("ktconvert", "verify", tiny_pack(OCR), "--source", plain, *flags, "a")
    assert outcome.status == 0, outcome.err
    for part in ("MTP layer", "vision tower"):
        assert f"The source has no {part}" in outcome.out
        assert f"The source has no {part}" in (tmp_path / "a/parity.html").read_text()
    assert "--mmproj" in command("ktconvert", plain, "--to", "amxint8", *PLAINLY).err
    outcome = command("ktconvert", "verify", "pack", "--source", whole, *flags, "b")
    assert outcome.status == 0, outcome.err
    for part in ("MTP layer", "vision tower"):
        assert f"The source's {part} is not in the pack" in outcome.out


def test_a_broken_mtp_layer_is_refused_and_can_be_left_out(command, refused, ocr):
    edit_tensors(ocr, lambda tensors: tensors.pop("model.language_model.layers.2.enorm.weight"))
    arguments = ["ktconvert", ocr, "--to", "amxint8", *PLAINLY]
    refused(arguments, "layers.2.enorm.weight", "--no-mtp")
    assert "of multi-token prediction left out" in command(*arguments, "--no-mtp").err
    assert parts_of(command, "pack") == (False, True)


@pytest.mark.parametrize(
    "name",
    ["model.language_model.layers.2.eh_proj.bias", "model.visual.post_conv_layernorm.weight"],
)
def test_a_tensor_that_the_part_has_no_use_for_is_refused(refused, ocr, name):
    edit_tensors(ocr, lambda tensors: tensors.update({name: torch.ones(72)}))
    refused(
        ["ktconvert", ocr, "--to", "amxint8"], name.partition("layers")[2] or name, "does not use"
    )


def test_safetensors_with_no_tower(command, ocr):
    edit_tensors(ocr, lambda tensors: [tensors.pop(n) for n in list(tensors) if "visual" in n])
    (ocr / "preprocessor_config.json").unlink()
    assert "will take no images" in command("ktconvert", ocr, "--to", "amxint8", *PLAINLY).err
    assert parts_of(command, "pack") == (True, False)


def test_where_the_image_settings_come_from(refused, ocr):
    settings = json.loads((ocr / "preprocessor_config.json").read_text())
    assert open_source(str(ocr)).model.tower.format.most_pixels == 28 * 28 * 2 * 48
    (ocr / "preprocessor_config.json").unlink()
    refused(["ktconvert", ocr, "--to", "amxint8"], "preprocessor_config.json is missing")
    nested = {"image_processor": settings | {"image_mean": [0.1, 0.2, 0.3]}}
    (ocr / "processor_config.json").write_text(json.dumps(nested))
    assert open_source(str(ocr)).model.tower.format.mean == (0.1, 0.2, 0.3)
    edit_json(ocr / "processor_config.json", lambda c: c["image_processor"].update(resample=2))
    refused(["ktconvert", ocr, "--to", "amxint8"], "image_processor.resample")


def test_an_mmproj_file_gives_the_tower(command, ggufs, ocr, tmp_path, short_parity):
    gguf, mmproj = ggufs
    flags = ["--to", "amxint8", "-o", "pack"]
    outcome = command("ktconvert", gguf, "--mmproj", mmproj, *flags)
    assert outcome.status == 0, outcome.err
    assert "9,633,792 pixels" in outcome.err
    assert "warn: The source's own perplexity" in outcome.err  # Which fails a text model.
    verify = ["ktconvert", "verify", "pack", "--allow-high-perplexity", "--json", "--source"]
    report = json.loads(command(*verify, gguf, "--mmproj", mmproj).out)
    assert (report["not_compared"], len(report["vision"]["stages"])) == ([], 7)

    adopted, original = open_source(str(gguf), ocr, mmproj), open_source(str(ocr))
    assert adopted.model.tower.format == original.model.tower.format
    assert all_weights(adopted) == all_weights(original)


def test_an_mmproj_file_that_does_not_belong(refused, ggufs, tiny, ocr, tmp_path):
    gguf, mmproj = ggufs

    def assert_refused(source, projector, *words, flags=()):
        refused(["ktconvert", source, "--mmproj", projector, "--to", "amxint8", *flags], *words)

    def changed(name, keys=None, without=None):
        def edit(own, arrays):
            own.update(keys or {})
            arrays.pop(without, None)

        return rounded_copy(mmproj, tmp_path / name, edit=edit)

    assert_refused(ocr, mmproj, "--mmproj is for a GGUF")
    assert_refused(llama_cpp.convert(tiny(MOE)[1]), mmproj, "takes no images")
    assert_refused(gguf, gguf, "not a vision projector")
    assert_refused(gguf, "absent.gguf", "absent.gguf is missing")
    assert_refused(gguf, changed("a", {"clip.projector_type": "gemma3"}), "'gemma3'")
    assert_refused(gguf, changed("b", {"clip.vision.projection_dim": 80}), "out_hidden_size")
    assert_refused(gguf, changed("c", without="v.patch_embd.weight.1"), "lacks", "weight.1")
    edit_json(ocr / "config.json", lambda config: config["vision_config"].update(rms_norm_eps=0.5))
    assert_refused(gguf, mmproj, "vision_config.rms_norm_eps is 1e-05", flags=["--config", ocr])


@pytest.mark.parametrize("key", ["rope.dimension_sections", "rope.dimension_count"])
def test_other_glm4_files_are_refused(refused, ggufs, tmp_path, key):
    def edit(keys, arrays):
        if "sections" in key:
            del keys[f"glm4.{key}"]
        else:
            keys[f"glm4.{key}"] = 8

    other = rounded_copy(ggufs[0], tmp_path / "glm4.gguf", edit=edit)
    refused(["ktconvert", other, "--to", "amxint8"], "GLM-4V", "only GLM-OCR")


def test_an_export_leaves_out_the_mtp_layer_and_refuses_glm_ocr(
    command, refused, tiny_pack, tmp_path
):
    outcome = command("ktconvert", "export", tiny_pack(MOE, "marlin"), "-o", "with")
    assert "The MTP layer is left out" in outcome.err
    command("ktconvert", "export", tiny_pack("glm4_moe", "marlin"), "-o", "without")
    assert tiny_models.contents(tmp_path / "with") == tiny_models.contents(tmp_path / "without")
    refused(["ktconvert", "export", tiny_pack(OCR, "marlin")], "glm_ocr", "cannot be exported")
