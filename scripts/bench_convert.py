"""Time and peak anonymous memory of conversions, beside llama.cpp's on the same text.

    python scripts/bench_convert.py MODEL --out FOLDER --llama-cpp CHECKOUT

CHECKOUT holds convert_hf_to_gguf.py and build/bin. The packs and GGUFs stay in FOLDER, for the
other benchmarks.
"""

import subprocess
import sys
from pathlib import Path

import click
from harness import EXISTING, Benchmark, Usage, measure, out_option, table, threads_option

from ktconvert import texts
from ktconvert.sources import open_source

PEER_STEPS = {"amxint8": ("convert", "Q8_0"), "amxint4": ("convert", "imatrix", "Q4_K_M")}


def measure_llama_cpp(
    checkout: Path, model: Path, text: Path, out: Path, threads: int
) -> dict[str, Usage]:
    tools, bf16, imatrix = checkout / "build/bin", out / "bf16.gguf", out / "imatrix.gguf"
    converter = [sys.executable, checkout / "convert_hf_to_gguf.py", model, "--outtype", "bf16"]
    gather = [tools / "llama-imatrix", "-m", bf16, "-f", text, "-o", imatrix, "-t", threads]
    quantize, q4 = tools / "llama-quantize", out / "q4_k_m_imatrix.gguf"
    return {
        "convert": measure(*converter, "--outfile", bf16),
        "Q8_0": measure(quantize, bf16, out / "q8_0.gguf", "Q8_0", threads),
        "imatrix": measure(*gather, "-c", 512, "--parse-special", "--no-ppl"),
        "Q4_K_M": measure(quantize, "--imatrix", imatrix, bf16, q4, "Q4_K_M", threads),
    }


@click.command(cls=Benchmark, help=__doc__)
@click.argument("model")
@out_option
@click.option("--llama-cpp", "checkout", type=EXISTING)
@threads_option
def main(model: str, out: Path, checkout: Path | None, threads: int) -> None:
    source = open_source(model)
    folder, text = source.location.path, out / "calibration.txt"
    out.mkdir(parents=True, exist_ok=True)
    text.write_text("\n\n".join(body for body, _ in texts.documents(texts.CALIBRATION, source)))
    for file in folder.glob("*.safetensors"):  # Both sides start with a warm page cache.
        subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)

    theirs = measure_llama_cpp(checkout, folder, text, out, threads) if checkout else {}
    rows = [(f"llama.cpp {step}", usage, "") for step, usage in theirs.items()]
    for target, parity in (("amxint8", "off"), ("amxint8", "full"), ("amxint4", "full")):
        command = [sys.executable, "-m", "ktconvert", folder, "--to", target, "--parity", parity]
        usage = measure(*command, "-o", out / target, "--force", "--threads", threads)
        peer = sum(theirs[step].seconds for step in PEER_STEPS[target]) if theirs else 0
        ratio = f"{usage.seconds / peer:.2f} × {peer:.0f} s" if peer else ""
        rows.append((f"ktconvert {target}, parity {parity}", usage, ratio))
    row = table("Step", "Seconds", "Peak anonymous MB", "Against llama.cpp")
    for name, usage, ratio in rows:
        row(name, f"{usage.seconds:.1f}", f"{usage.peak_bytes / 1e6:.0f}", ratio)


if __name__ == "__main__":
    main()
