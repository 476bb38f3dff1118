"""Mean KL divergence from the source model: packs beside llama-perplexity, on the same tokens.

    python scripts/bench_kl.py MODEL --pack PACK --gguf Q8_0.gguf --llama-perplexity PATH

transformers runs the source in float32. Its log-probabilities are saved in the file format of
`llama-perplexity --kl-divergence-base`, and both sides are scored against that one file by the
same rule: the second half of each chunk, leaving out probabilities below e^-16.

A --decoded GGUF runs as a bf16 pack instead. That is for ik_llama.cpp's types, which llama.cpp
cannot run. Its activations are not rounded, so its figure is a little lower than its own engine's.
"""

import re
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import xxhash
from harness import EXISTING, ROOT, Benchmark, run, table, threads_option

import ktconvert
import ktrt

CHUNK = 512
FLOOR = 16.0
REFERENCE_CHUNKS = 33
LIBRARY_MODULES = (
    "argparse ast calendar configparser csv difflib fractions ftplib gzip heapq inspect "
    "ipaddress pathlib pickle queue random shutil smtplib statistics tarfile threading zipfile"
)
WIKITEXT = ROOT.parent / "shared/data/wikitext2-test.txt"
prose_option = click.option(
    "--prose", type=EXISTING, default=WIKITEXT, help="WikiText-2's test set."
)
cache_option = click.option("--cache", type=click.Path(path_type=Path), default=ROOT / "build/kl")


def corpus(name: str, prose: Path) -> str:
    if name == "prose":
        return prose.read_text()
    if name == "languages":
        return (ROOT / "scripts/data/languages.txt").read_text()
    library = Path(sysconfig.get_path("stdlib"))
    files = [library / f"{module}.py" for module in LIBRARY_MODULES.split()]
    # This skips the licence and imports, which are much alike in every module.
    return "".join(file.read_text()[4000:8500] for file in files if file.exists())


def row_type(vocab_size: int) -> np.dtype:
    steps = ("steps", "<u2", (vocab_size + vocab_size % 2,))
    return np.dtype([("step", "<f4"), ("lowest", "<f4"), steps])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def scored(context: int) -> int:
    return context - 1 - context // 2


def find_or_write_reference(
    source: str, name: str, text: str, chunks: int, cache: Path, context: int = CHUNK
) -> Path:
    key = xxhash.xxh3_64_hexdigest(f"{source} {chunks} {context} {text}".encode())
    if (path := cache / f"{name}-{key}.logits").exists():
        return path
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(ids) < chunks * context:
        raise click.UsageError(f"The text has {len(ids)} tokens, too few for {chunks} chunks.")
    tokens = np.array(ids[: chunks * context], "<i4").reshape(chunks, context)
    if start := tokenizer("")["input_ids"]:  # llama-perplexity begins each chunk with it too.
        tokens[:, 0] = start[0]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    vocab_size = model.config.vocab_size
    cache.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file, torch.inference_mode():
        file.write(b"_logits_" + np.array([context, vocab_size, chunks], "<i4").tobytes())
        file.write(tokens.tobytes())
        for chunk in torch.from_numpy(tokens).long():
            logits = model(chunk[None], logits_to_keep=scored(context) + 1).logits[0, :-1]
            logs = log_softmax(logits.numpy())
            rows = np.zeros(scored(context), row_type(vocab_size))
            rows["lowest"] = np.maximum(logs.min(axis=1), logs.max(axis=1) - FLOOR)
            rows["step"] = (logs.max(axis=1) - rows["lowest"]) / 65535
            steps = (logs - rows["lowest"][:, None]) / rows["step"][:, None]
            rows["steps"][:, :vocab_size] = np.rint(steps.clip(0, 65535))
            file.write(rows.tobytes())
    return partial.rename(path)


def score_pack(
    pack: Path, reference: Path, count: int, device: str = "cpu", **options: Any
) -> tuple[float, float]:
    """The mean KL over the first `count` chunks, and its standard error."""
    context, vocab_size, chunks = np.fromfile(reference, "<i4", 3, offset=8).tolist()
    tokens = np.fromfile(reference, "<i4", chunks * context, offset=20).reshape(chunks, context)
    shape = chunks, scored(context)
    stored = np.memmap(reference, row_type(vocab_size), "r", 20 + tokens.nbytes, shape)
    divergences = []
    with ktrt.load(pack, device=device, **options) as model:
        for chunk, rows in zip(tokens[:count], stored[:count], strict=True):
            ours = log_softmax(model.logits(chunk.tolist())[context // 2 : -1])
            base = rows["steps"][:, :vocab_size] * rows["step"][:, None] + rows["lowest"][:, None]
            terms = np.where(base > -FLOOR, np.exp(base) * (base - ours), 0)
            divergences.append(terms.sum(axis=1, dtype=np.float64))
    each = np.concatenate(divergences)
    return float(each.mean()), float(each.std(ddof=1) / np.sqrt(each.size))


def score_gguf(binary: Path, gguf: Path, reference: Path, threads: int) -> tuple[float, float]:
    """The peer's output is kept beside the reference, until the binary or the GGUF changes."""
    stamps = [(path.resolve(), path.stat().st_mtime_ns) for path in (binary, gguf)]
    log = reference.with_suffix(f".{xxhash.xxh3_64_hexdigest(repr(stamps).encode())}.log")
    if not log.exists():
        context = np.fromfile(reference, "<i4", 1, offset=8)[0]
        command = [binary, "-m", gguf, "-c", context, "-t", threads, "--kl-divergence"]
        done = run(*command, "--kl-divergence-base", reference)
        if "KLD:" not in done.stdout + done.stderr:
            raise click.ClickException(f"{binary} failed:\n{done.stderr[-2000:]}")
        log.write_text(done.stdout + done.stderr)
    mean, error = re.findall(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", log.read_text())[0]
    return float(mean), float(error)


def score_decoded(gguf: Path, reference: Path, count: int, threads: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(dir=reference.parent) as folder:
        pack = ktconvert.convert(gguf, "bf16", Path(folder, "pack"), parity=False, threads=threads)
        return score_pack(pack, reference, count, threads=threads)


@click.command(cls=Benchmark, help=__doc__)
@click.argument("source")
@click.option("--pack", "packs", type=EXISTING, multiple=True)
@click.option("--gguf", "ggufs", type=EXISTING, multiple=True)
@click.option("--decoded", type=EXISTING, multiple=True)
@click.option("--llama-perplexity", "binary", type=EXISTING)
@click.option("--text", "texts", type=click.Choice(["prose", "code", "languages"]), multiple=True)
@prose_option
@click.option("--chunks", default=REFERENCE_CHUNKS)
@click.option("--context", default=CHUNK, help="The tokens in a chunk.")
@click.option("--kv-cache-dtype", default="auto")
@threads_option
@cache_option
def main(
    source: str,
    packs: tuple[Path, ...],
    ggufs: tuple[Path, ...],
    decoded: tuple[Path, ...],
    binary: Path | None,
    texts: tuple[str, ...],
    prose: Path,
    chunks: int,
    context: int,
    kv_cache_dtype: str,
    threads: int,
    cache: Path,
) -> None:
    if ggufs and not binary:
        raise click.UsageError("--gguf needs --llama-perplexity.")
    options: dict[str, Any] = {"threads": threads, "kv_cache_dtype": kv_cache_dtype}
    for name in texts or ("prose", "code", "languages"):
        text = corpus(name, prose)
        reference = find_or_write_reference(source, name, text, chunks, cache, context)
        peers = {g: score_gguf(binary, g, reference, threads) for g in ggufs} if binary else {}
        peers |= {gguf: score_decoded(gguf, reference, chunks, threads) for gguf in decoded}
        ours = {pack: score_pack(pack, reference, chunks, **options) for pack in packs}
        title = f"{name}, {chunks * scored(context):,} scored tokens"
        row = table(title, "MB", "KL ± standard error", *(f"× {gguf.stem}" for gguf in peers))
        for path, (mean, error) in (peers | ours).items():
            size = sum(file.stat().st_size for file in (path.iterdir() if path in ours else [path]))
            ratios = (f"{mean / theirs:.2f}" for theirs, _ in peers.values())
            row(path.name, f"{size / 1e6:.0f}", f"{mean:.5f} ± {error:.5f}", *ratios)


if __name__ == "__main__":
    main()
