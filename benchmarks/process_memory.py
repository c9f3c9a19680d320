"""Memory statistics of a process, from Linux's /proc file system."""

import re
from pathlib import Path


def read_memory_mb(field_name: str, pid: int | None = None, file_name: str = "status") -> float:
    """Return a field of `/proc/PID/FILE_NAME` in megabytes, or 0 if it is absent, as it is for a zombie process.

    Args:
        field_name: For example `VmRSS`, `VmHWM` or `Private_Dirty`.
        pid: By default, the current process.
        file_name: `status` or `smaps_rollup`.
    """
    content = Path(f"/proc/{pid or 'self'}/{file_name}").read_text()
    match = re.search(rf"^{field_name}:\s*(\d+) kB", content, re.MULTILINE)
    return int(match[1]) * 1024 / 1e6 if match else 0.0
