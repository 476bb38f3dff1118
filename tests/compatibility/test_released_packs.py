"""A pack that a release wrote opens, whole, in every later one. Never change what is in packs/.

To add a case, list it in write_packs.py and run that. It leaves the others alone.
"""

from pathlib import Path

import numpy as np
import pytest

import ktconvert
import ktrt
from forced_choices import FLOAT32, GROWTH, INT8_FLIPS, Recorder, median_for
from ktformats.codecs import CODECS
from ktformats.groups import OFFSETS
from ktformats.manifest import VERSION
from ktformats.reader import Pack
from ktformats.storage import ROTATION_BLOCKS
from ktrt.models import FAMILIES
from tiny_models import INT8_ROUNDING, row_errors

ARCHIVES = sorted((Path(__file__).parent / "packs").glob("v*/*.tar.zst"))
# Kernels that sum in another order may tip an input to the next code. The two runs share all
# earlier roundings, so they differ by less than one run's rounding of all its inputs.
OTHER_KERNELS = INT8_ROUNDING * GROWTH


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    """Unpacking checks each checksum, and replays the probe of every layer."""
    folder = tmp_path_factory.mktemp("released")
    return {
        each: ktconvert.convert(each, "auto", folder / str(i)) for i, each in enumerate(ARCHIVES)
    }


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_and_gives_its_logits(packs, monkeypatch, archive):
    expected = np.load(str(archive).removesuffix(".tar.zst") + ".npz")
    recorder, tokens = Recorder(monkeypatch), expected["tokens"].tolist()
    drafting = "mtp" if "+mtp" in archive.name else "off"
    with ktrt.load(packs[archive], "cpu", kv_cache_dtype="f16", speculative=drafting) as model:
        found = model.logits(tokens)
        recorder.assert_close(found, packs[archive], tokens, INT8_FLIPS, FLOAT32)
        assert list(model.generate([{"role": "user", "content": "Hello"}], 8, 0, ignore_eos=True))
    released, theirs = (expected[key].astype(np.float32) for key in ("released", "transformers"))
    errors = row_errors(found, released)
    assert errors.max() < OTHER_KERNELS
    assert np.median(errors) < OTHER_KERNELS / 2
    pack = Pack(packs[archive])
    bits = min(pack.storage(name).codec.bits for name in pack.manifest.tensors)
    # This is a median, since transformers made its own choices of experts.
    assert np.median(row_errors(found, theirs)) < median_for(bits)


def test_each_format_version_has_packs(packs):
    versions = {
        (archive.parent.name, Pack(pack).manifest.version) for archive, pack in packs.items()
    }
    assert versions == {(f"v{number}", number) for number in range(1, VERSION + 1)}


def test_each_family_and_each_way_of_storing_has_one(packs):
    held = set()
    for pack in map(Pack, packs.values()):
        held.add(pack.description.family)
        for each in map(pack.storage, pack.manifest.tensors):
            held |= {each.encoding, each.layout, each.rotation}
            held |= {each.grouping.offset} if each.grouping else set()
    names = [name for codec in CODECS for name in (codec.encoding, *codec.layouts)]
    assert {*FAMILIES, *names, *ROTATION_BLOCKS, *OFFSETS} - held == set()


def test_format_2_keeps_its_settings(packs):
    [pack] = (pack for archive, pack in packs.items() if archive.match("v2/settings.*"))
    with ktrt.load(pack, "cpu") as model:
        assert "".join(model.generate("x")) == "a" * 5
        assert model._pipeline.engine.max_model_len == 8 * 128
