"""Compares tiny models' logits at every position with those of llama.cpp's runtime.

LLAMA_CPP is its source folder, with shared libraries built somewhere below it. KINDS are those of
tests/tiny_models.py; the default is all. Each cell is the largest relative error of a position.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import llama_limits
import numpy as np
import transformers
from harness import from_tests, run, table

from ktconvert.sources import open_source
from ktformats.errors import InputError
from ktrt.backends.reference import ReferenceOps

tiny_models, llama_cpp, gguf_files = map(from_tests, ("tiny_models", "llama_cpp", "gguf_files"))
KINDS = tiny_models.KINDS | tiny_models.WINDOW_KINDS
TOKENS = tiny_models.random_tokens(300)  # Past every window, and past two strides of 128.
TOLERANCE = 1e-4  # The tests allow the same against transformers.


def compile_driver(source: Path, output: Path) -> Path:
    library = next(source.rglob("libllama.so"), None)
    if library is None:
        raise click.ClickException(f"{source} holds no libllama.so. Build llama.cpp there first.")
    code = Path(__file__).with_name("llama_logits.cpp")
    headers = f"-I{source}/include", f"-I{source}/ggml/include"
    linking = f"-L{library.parent}", f"-Wl,-rpath,{library.parent}", "-lllama", "-lggml-base"
    run(os.environ.get("CXX", "c++"), code, *headers, *linking, "-o", output)
    return output


def their_logits(driver: Path, gguf: Path, flash: bool) -> np.ndarray:
    def add_a_merge(keys: dict[str, Any], _: object) -> None:
        keys["tokenizer.ggml.merges"] = ["a b"]  # llama.cpp loads no tokenizer without one.

    model, tokens, logits = (driver.with_name(name) for name in ("model.gguf", "tokens", "logits"))
    gguf_files.rounded_copy(gguf, model, edit=add_a_merge)
    np.array(TOKENS, np.int32).tofile(tokens)
    command: list[Path | str] = [driver, model, tokens, logits, *(["flash"] if flash else [])]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ChildProcessError(f"llama.cpp failed:\n{done.stderr[-1000:]}")
    return np.fromfile(logits, np.float32).reshape(len(TOKENS), -1)


def our_logits(path: Path) -> np.ndarray:
    source = open_source(str(path))
    return source.model(ReferenceOps(source, [TOKENS])).numpy()


def verdict(logits: Callable[[], np.ndarray], expected: np.ndarray) -> tuple[bool, str]:
    try:
        errors = tiny_models.row_errors(logits(), expected)
    except InputError as refusal:
        click.echo(refusal, err=True)
        return False, "REFUSED"
    wrong = np.flatnonzero(~(errors < TOLERANCE))  # A NaN is wrong too.
    if wrong.size:
        return False, f"{errors.max():.1e}: {wrong.size} DIFFER, from position {wrong[0]}"
    return True, f"{errors.max():.1e}"


def compare(kind: str, driver: Path) -> list[tuple[bool, str]]:
    family, settings = KINDS[kind]
    model = tiny_models.build(kind, **llama_limits.changes(family, tiny_models.COMMON | settings))
    folder = tiny_models.save(model, driver.parent / kind)
    try:
        gguf = llama_cpp.convert(folder)
        expected = their_logits(driver, gguf, llama_limits.needs_flash_attention(family))
    except (AssertionError, ChildProcessError) as error:
        click.echo(error, err=True)
        return [(False, "NOT RUN")] * 3
    return [
        verdict(lambda: our_logits(folder), expected),
        verdict(lambda: our_logits(gguf), expected),
        verdict(lambda: tiny_models.logits(model, TOKENS), expected),
    ]


@click.command(help=__doc__)
@click.argument(
    "source",
    metavar="LLAMA_CPP",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
)
@click.argument("kinds", metavar="[KINDS]...", nargs=-1, type=click.Choice(list(KINDS)))
def main(source: Path, kinds: tuple[str, ...]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        driver = compile_driver(source, Path(scratch, "llama_logits"))
        row = table("Kind", "Ours, from safetensors", "Ours, from the GGUF", "transformers")
        for kind in dict.fromkeys(kinds or tiny_models.KINDS):
            passed, cells = zip(*compare(kind, driver), strict=True)
            row(kind, *cells)
            if not all(passed):
                failed.append(kind)
    if failed:
        raise click.ClickException(f"No agreement with llama.cpp for {', '.join(failed)}.")


if __name__ == "__main__":
    main()
