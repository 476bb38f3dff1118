"""GLM-OCR's vision tower at its real size, with synthetic weights, beside transformers' own."""

import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import synthetic
import torch
import transformers
from harness import Benchmark, table, threads_option

import ktconvert
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.engine.images import Encoder
from ktrt.engine.request import Image
from ktrt.models import model_of


def time_ours(encoder: Encoder, patches: np.ndarray, side: int) -> np.ndarray:
    """The seconds of each stage."""
    moments = [time.perf_counter()]
    for _ in encoder.encode(Image(0, side, side, b"", lambda: patches)):
        moments.append(time.perf_counter())
    return np.diff(moments)


def time_theirs(tower: Any, patches: np.ndarray, side: int) -> float:
    start, grid = time.perf_counter(), torch.tensor([[1, side, side]])
    with torch.inference_mode():
        tower(torch.from_numpy(patches).to(tower.dtype), grid_thw=grid)
    return time.perf_counter() - start


@click.command(cls=Benchmark, help=__doc__)
@click.option("--side", "sides", default=[16, 36], multiple=True, help="In tokens of 28 pixels.")
@threads_option
def main(sides: list[int], threads: int) -> None:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        source = synthetic.write("GLM-OCR", Path(folder, "source"))
        pack = Pack(ktconvert.convert(source, "amxint8", Path(folder, "pack"), parity=False))
        theirs: Any = transformers.GlmOcrModel.from_pretrained(source, dtype=torch.bfloat16)
        tower = model_of(pack).tower
        assert tower
        encoder, merge = Encoder(Device(threads), pack, tower), tower.format.merge
        row = table("Image tokens", "Seconds", "Longest stage", "transformers in bfloat16", "Ratio")
        for number, side in enumerate([2, *sides]):
            shape = (side * merge) ** 2, tower.format.patch_floats
            patches = np.random.default_rng(0).standard_normal(shape, np.float32)
            ours = time_ours(encoder, patches, side)
            peer = time_theirs(theirs.visual, patches, side * merge)
            if number:  # The first image only warms both up.
                seconds = (f"{each:.2f}" for each in (ours.sum(), ours.max(), peer))
                row(side**2, *seconds, f"{peer / ours.sum():.2f}")


if __name__ == "__main__":
    main()
