"""`ktconvert verify`: a pack's checksums and probe, and with its source the whole report again."""

from pathlib import Path
from typing import Any

from ktconvert.sources import open_source
from ktconvert.sources.agreement import differences
from ktformats.errors import CheckError, InputError
from ktformats.files import write_whole
from ktformats.manifest import REPORT_FILES
from ktformats.reader import Pack
from ktrt import probe
from ktrt.backends.native.device import Device, usable_threads
from ktrt.console import notice
from ktrt.integrity import check_weights
from ktrt.models import model_of


def check_sums(pack: Pack, threads: int) -> None:
    try:
        pack.verify_small_files()
        check_weights(pack, threads)
    except InputError as error:  # Here a mismatch is the answer to the question, not bad input.
        raise CheckError(str(error)) from None


def check_alone(pack: Pack, device: Device) -> dict[str, Any]:
    check_sums(pack, device.threads)
    return {
        "checksums": len(pack.manifest.tensors) + len(pack.manifest.files),
        "kernels": device.kernels,
        "probe_share_of_tolerance": probe.replay(device, pack, model_of(pack), release=True),
    }


def verify(
    path: Path,
    given_source: str | None,
    config: Path | None,
    mmproj: Path | None,
    text: Path | None,
    folder: Path | None,
    allow_high_perplexity: bool,
    threads: int | None,
) -> dict[str, Any]:
    """The new report goes to `folder`, or into a pack that has none. No report is replaced."""
    pack, device = Pack(path), Device(usable_threads(threads))
    if given_source is None:
        if mmproj:
            raise InputError("--mmproj needs --source, the GGUF that it came with.")
        if text or folder:
            raise InputError("--text and --report need --source, the model to compare with.")
        result = check_alone(pack, device)
        stored = pack.report()
        return {"verdict": "pass", "findings": [], **(stored or {}), "verified": result}

    from ktconvert.parity.report import measure, report_files  # Brings in torch.

    model = model_of(pack)
    source = open_source(given_source, config, mmproj, mtp=bool(model.mtp))
    if found := differences(model, source.model, ("the pack", "the source")):
        raise InputError(
            f"{given_source} is not the model that {path} was made from: {'; '.join(found)}."
        )
    if folder and (earlier := _reports_in(folder)):
        raise InputError(f"{earlier[0]} exists. Remove it, or choose another --report.")
    result = check_alone(pack, device)
    report = measure(source, pack, device, text, allow_high_perplexity)
    unreported = not (pack.manifest.verdict or _reports_in(path))
    if folder is None and text is None and report["own_source"] and unreported:
        folder = path
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in report_files(report).items():
                write_whole(folder / name, content)
            notice(f"Wrote the report to {folder}.")
        except OSError as error:  # A read-only pack must not cost the user the result.
            notice(f"The report could not be saved in {folder}: {error.strerror}.")
    return report | {"verified": result}


def _reports_in(folder: Path) -> list[Path]:
    return [folder / name for name in REPORT_FILES if (folder / name).exists()]
