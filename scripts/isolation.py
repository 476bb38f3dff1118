"""Runs other people's programs with an empty environment and home, and no network but loopback."""

import fcntl
import socket
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

# The user namespace lets anyone make the others. The PID namespace hides the processes outside, and
# with the signal it ends every process inside when the caller dies.
UNSHARE = (
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--map-current-user", "--keep-caps"),
    *("--net", "--pid", "--mount-proc", "--kill-child"),
)
# The capabilities are only for bringing loopback up.
_WITHOUT_CAPABILITIES = "setpriv", "--ambient-caps=-all", "--inh-caps=-all"

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def require_namespaces() -> None:
    tried = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if tried.returncode:
        raise SystemExit(
            f"Agents run only in a network namespace, and none can be made: {tried.stderr.strip()}"
            "\nAllow unprivileged user namespaces."
        )


def require_only_loopback() -> None:
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise SystemExit(
            f"Agents run only where loopback is the only network, and here is {others[0]} too. "
            "Start them with scripts/check_clients.py."
        )


def bring_up_loopback() -> None:
    require_only_loopback()
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def run(
    command: Sequence[str], programs: Path, home: Path, folder: Path, seconds: float
) -> subprocess.CompletedProcess[str]:
    require_only_loopback()
    (scratch := home / "tmp").mkdir(exist_ok=True)
    return subprocess.run(
        [*_WITHOUT_CAPABILITIES, *command],
        env={"HOME": str(home), "PATH": f"{programs}:{SYSTEM_PATH}", "TMPDIR": str(scratch)},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
    )
