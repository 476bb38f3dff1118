"""An n-gram table is read on demand, and need not fit in memory."""

import ctypes
import mmap
import shutil
from dataclasses import replace

import numpy as np
import pytest

import ktconvert
import ktrt
import tiny_models
from ktconvert.planning.fit import Machine, PlannedPack, Serving
from ktformats.errors import InputError
from ktformats.reader import Pack
from ktrt import loading
from ktrt.models import model_of
from ktrt.settings import Settings
from tiny_models import random_tokens, row_errors

TABLE = "layers.0.ngrams.table"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The table is 19 MB of a 20 MB pack."""
    folder = tmp_path_factory.mktemp("table")
    model = tiny_models.build("qwen4_exp", ngram_vocab_size_base=70_000)
    source = tiny_models.save(model, folder / "model")
    return model, ktconvert.convert(source, "amxint8", folder / "pack", parity=False)


def share_in_memory(part):
    start = part.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    pages = np.zeros(part.nbytes // mmap.PAGESIZE, np.uint8)
    size, out = ctypes.c_size_t(len(pages) * mmap.PAGESIZE), ctypes.c_void_p(pages.ctypes.data)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), size, out) == 0
    return (pages & 1).mean()


def test_a_later_start_reads_only_the_rows_that_are_used(large, monkeypatch, capsys):
    model, path = large
    monkeypatch.setattr(loading, "usable_memory", lambda: 5 << 20)
    tokens = random_tokens(8)
    with ktrt.load(path, "cpu") as first:
        assert np.median(row_errors(first.logits(tokens), tiny_models.logits(model, tokens))) < 0.05
    del first
    pack = Pack(path)
    pack.uncache(TABLE)
    if share_in_memory(codes := pack.parts(TABLE)["codes"]) > 0.1:
        pytest.skip("This file system keeps its files in memory.")
    engine = loading.start_engine(pack, Settings("cpu"))
    engine.logits(tokens)
    engine.close()
    assert share_in_memory(codes) < 0.5  # The tensors beside it are read with some more.
    assert "larger than memory" not in capsys.readouterr().err


def test_a_damaged_table_is_found_at_the_first_start(tiny_pack, tmp_path):
    path = shutil.copytree(tiny_pack("qwen4_exp"), tmp_path / "pack")
    file, codes = path / "layer-000.safetensors", Pack(path).parts(TABLE)["codes"].tobytes()
    file.write_bytes(file.read_bytes().replace(codes, codes[::-1]))
    with pytest.raises(InputError, match=TABLE):
        ktrt.load(path, "cpu")


def test_the_plan_leaves_it_on_the_disk(large):
    pack = Pack(large[1])
    model, storages = model_of(pack), {n: e.storage for n, e in pack.manifest.tensors.items()}
    huge = replace(storages[TABLE], shape=(320_000_000, 160))
    planned = PlannedPack(storages | {TABLE: huge}, pack.nbytes + huge.nbytes)
    assert Serving(model, planned, Machine(8 << 30, 16)).fits
    assert not Serving(model, replace(planned, storages=storages), Machine(8 << 30, 16)).fits
