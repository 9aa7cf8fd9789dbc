"""A process's memory, as Linux accounts for it."""

import re
from pathlib import Path

IS_MEASURABLE = Path("/proc/self/smaps_rollup").exists()


def held_bytes(pid: int | str = "self") -> int:
    """The proportional set size, in which a shared page counts once over all who map it.

    Mapped files are left out, since their share depends on what else runs on the machine.
    """
    sizes = _sizes(f"/proc/{pid}/smaps_rollup")
    return sizes["Pss"] - sizes.get("Pss_File", 0)


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """Since `reset_peak`. The kernel's own mark misses no short peak, as sampling would."""
    sizes = _sizes("/proc/self/status")
    return held_bytes() + sizes["VmHWM"] - sizes["VmRSS"]


def _sizes(path: str) -> dict[str, int]:
    found = re.findall(r"^(\w+):\s+(\d+) kB$", Path(path).read_text(), re.MULTILINE)
    return {name: int(kibibytes) << 10 for name, kibibytes in found}
