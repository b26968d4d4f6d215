"""MPI launchers whose ranks all stay on this machine and talk over loopback only."""

import shutil
import subprocess
import sys
from functools import cache


@cache
def isolated() -> tuple[str, ...]:
    """Where we may make one, a prefix that runs a command in a network with no way out."""
    prefix = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    allowed = subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0
    return prefix if allowed else ()


def mpirun(transport: str = "tcp", bind_to: str = "none") -> list[str]:
    """Open MPI's launcher. The transport is `tcp`, or `vader` for shared memory."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {
        "pml": "ob1",
        "btl": f"{transport},self",
        "btl_tcp_if_include": loopback,
        "oob_tcp_if_include": loopback,
    }
    command = [*isolated(), shutil.which("mpirun.openmpi") or "mpirun"]
    command += ["--allow-run-as-root", "--oversubscribe", "--bind-to", bind_to]
    for name, value in settings.items():
        command += ["--mca", name, value]
    return command
