"""The tunables of glibc's allocator for training, which glibc reads only when a process starts."""

import os
import platform
import sys

VARIABLE = "GLIBC_TUNABLES"
TUNABLES = ":".join(
    f"glibc.malloc.{tunable}"
    for tunable in (
        # Keep the memory of freed tensors for the next step. Otherwise each of its pages faults again.
        "mmap_max=0",
        f"trim_threshold={2**40}",
        # Coalesce small free blocks. Otherwise they fragment the heap, which grows by a quarter.
        "tcache_count=0",
        "mxfast=0",
        # One arena, so that the validation threads reuse that memory.
        "arena_max=1",
        # Request transparent huge pages, which reduce TLB misses on feature maps of many megabytes.
        "hugetlb=1",
    )
)


def reexec_with_malloc_tunables() -> None:
    """Replace this process with the same command under `TUNABLES`, unless the user has set `GLIBC_TUNABLES`."""
    is_embedded = "torch" in sys.modules  # Another program has called `main`, and must not be restarted.
    if not is_embedded and sys.platform == "linux" and VARIABLE not in os.environ and platform.libc_ver()[0] == "glibc":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {VARIABLE: TUNABLES})
