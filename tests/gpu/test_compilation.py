"""The kernels compile for real cards, as real models launch them."""

import re

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from ktformats.storage import Grouping, Storage
from ktrt.backends.gpu import kernels
from ktrt.backends.gpu.batch import BatchTable
from ktrt.backends.gpu.interface import Assignment, Heads
from ktrt.backends.gpu.matrix import PART_TYPES, repack
from ktrt.ops import Blocks, DeltaState, Span

# Bytes for one block, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
DECODE, PREFILL = 1, 4096
EXPERTS = (256, 2048, 7168)  # DeepSeek-V3's, as are the attention and the indexer.
Q4_K = Storage(EXPERTS, "int4-exact", "none", "tile", Grouping(256, "f16", "two-level"))
GPTQ = Storage(EXPERTS, "int4-exact", "permutation", "tile", Grouping(128, "f16", "zero"))
MARLIN = Storage(EXPERTS, "int4-grouped", "none", "marlin", Grouping(128, "f16", "centre"))
DENSE = Storage.usual((7168, 16384), "int8")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def batch_of(rows):
    table = BatchTable([Span(8000, rows, 1, np.arange(200))])
    return table.view(empty(table.size, dtype=torch.int64))


def product(storage, rows, rounding=False):
    parts = {k: empty(*v.shape, dtype=PART_TYPES[v.dtype]) for k, v in storage.parts.items()}
    matrix, pairs = repack(storage, parts), None
    if storage.experts > 1:
        pairs = Assignment(empty(8 * rows, dtype=torch.int64), storage.experts, storage.experts)
    rounded = kernels.round_inputs(empty(rows, matrix.inputs), matrix, pairs)
    if not rounding:
        kernels.multiply(rounded, matrix, pairs, None)


def attention(rows, count, heads, top_k=0):
    width = heads.values_at + heads.count * heads.dim + heads.extra
    q, cache = empty(rows, count, heads.dim + heads.extra), empty(64, width, dtype=torch.float16)
    selected = empty(rows, top_k, dtype=torch.int64) if top_k else None
    kernels.attend(q, cache, heads, 0.1, batch_of(rows), selected)


def indexer(rows, stride=1, heads=64):
    cache = empty(64, 128, dtype=torch.float16)
    q, weights = empty(rows, 128 * heads), empty(rows, heads) if heads > 1 else None
    kernels.index_scores(q, weights, cache, stride, batch_of(rows), slice(0, rows))


def convolution(rows):
    kernels.conv_silu(empty(rows, 8192), empty(4, 8192), empty(2, 3, 8192), batch_of(rows))


def delta_rule(rows, channels=1):
    shape, gates = DeltaState("Qwen3-Next", 16, 32, 128, 128), empty(rows, 32)
    kernels.delta_rule(
        empty(rows, 8192),
        empty(rows, 32, channels),
        gates,
        empty(2, 32, 128, 128),
        shape,
        batch_of(rows),
    )


# The last launch of each is compiled.
CASES = {
    "rotation": (product, DENSE, DECODE, True),
    "order": (product, GPTQ, DECODE, True),
    "int8 vector": (product, DENSE, DECODE),
    "marlin vector": (product, MARLIN, DECODE),
    "offset vector": (product, Q4_K, DECODE),
    "int8 blocks": (product, DENSE, PREFILL),
    "offset blocks": (product, Q4_K, PREFILL),
    "mxfp4 vector": (product, Storage.usual((128, 2880, 2880), "mxfp4"), DECODE),
    "nvfp4 blocks": (product, Storage.usual(EXPERTS, "nvfp4"), PREFILL),
    "iq4-xs vector": (product, Storage.usual(EXPERTS, "iq4-xs"), DECODE),
    "trellis vector": (product, Storage.usual(EXPERTS, "trellis3"), DECODE),
    "trellis blocks": (product, Storage.usual(DENSE.shape, "trellis6"), PREFILL),
    "bf16 blocks": (product, Storage.usual(EXPERTS, "bf16"), DECODE),
    "attention decode": (attention, DECODE, 64, Heads(4, 128, 512)),
    "attention prefill": (attention, PREFILL, 16, Heads(2, 256, 512)),
    "window": (attention, PREFILL, 64, Heads(8, 64, 512, window=128)),
    "latent prefill": (attention, PREFILL, 128, Heads(1, 512, extra=64)),
    "selected": (attention, DECODE, 128, Heads(1, 512, extra=64), 2048),
    "wide heads prefill": (attention, PREFILL, 16, Heads(2, 512, 1024)),
    "selected blocks": (attention, DECODE, 64, Heads(4, 128, 512, blocks=Blocks(128, 1, 4)), 60),
    "pooled prefill": (attention, PREFILL, 64, Heads(1, 512, stride=128)),
    "indexer": (indexer, DECODE),
    "pooled indexer": (indexer, DECODE, 4),
    "one head's indexer": (indexer, DECODE, 1, 1),
    "kda": (delta_rule, PREFILL, 128),
    "sinkhorn": (kernels.sinkhorn, empty(1, 4, 4), 20, 1e-6),
    "convolution": (convolution, PREFILL),
    "delta rule": (delta_rule, PREFILL),
}


def compiled(case, capability):
    launches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", lambda *a, **named: launches.append((a, named)))
        case[0](*case[1:])
    (kernel, *given), named = launches[-1]
    given = dict(zip(kernel.arg_names, given, strict=False)) | named
    fixed = {
        p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None
    }
    types = {n: "constexpr" if n in fixed else mangle_type(given[n]) for n in kernel.arg_names}
    pointers = [at for at, kind in enumerate(types.values()) if kind.startswith("*")]
    aligned = {(at,): [["tt.divisibility", 16]] for at in pointers}
    options = {name: named[name] for name in ("num_warps", "num_stages") if name in named}
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(ASTSource(kernel, types, fixed, aligned), target, options)


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("name", CASES)
def test_it_compiles_within_shared_memory(name, capability):
    kernel = compiled(CASES[name], capability)
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_MEMORY[capability]
    if name.endswith("vector") and "trellis" not in name:  # Words come 16 bytes at a time.
        assert re.search(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])
    elif name.endswith(("blocks", "prefill")):
        assert "mma" in kernel.asm["ptx"]
