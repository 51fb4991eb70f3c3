"""Process-wide settings that make our commands faster. `import llm_jax` changes none of them."""

import ctypes
import os
import platform
import resource
from pathlib import Path

from llm_jax.sharding.chips import MEMORY_SHARE_VARIABLES

# An unknown flag aborts the process, so a test gives these to every JAX that CI installs. docs/performance.md says why.
XLA_FLAGS = {
    "xla_cpu_prefer_vector_width": "512",
    "xla_gpu_enable_latency_hiding_scheduler": "true",
    "xla_gpu_enable_triton_gemm": "false",
}
GPU_MEMORY_SHARE = "0.9"
_OPEN_FILES = 10_240  # the most that macOS allows
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_LARGEST_C_INT = 2**31 - 1


def configure_process() -> None:
    """Call before JAX is imported. What the user has set in the environment wins."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "llm_jax"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    given = os.environ.get("XLA_FLAGS", "")
    if not given.strip() or given.lstrip().startswith("-"):  # Otherwise it names a file of flags.
        ours = [f"--{name}={value}" for name, value in XLA_FLAGS.items() if name not in given]
        os.environ["XLA_FLAGS"] = " ".join([given, *ours]).strip()
    if not any(name in os.environ for name in MEMORY_SHARE_VARIABLES):
        os.environ[MEMORY_SHARE_VARIABLES[0]] = GPU_MEMORY_SHARE
    keep_freed_memory()
    allow_open_files()


def allow_open_files() -> None:
    """Prepared data keeps its shards open, and the usual soft limit has room for only a few hundred."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_freed_memory() -> None:
    """XLA frees its scratch memory after every step; left to glibc, each step would fault every page in again."""
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_M_MMAP_THRESHOLD, _largest_kept_block()):  # Before 2.35, glibc takes none over 32 MiB.
            mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # never
        mallopt(_M_ARENA_MAX, 1)


def _largest_kept_block() -> int:
    """glibc often fails to reuse a kept block, and the next step takes another. So several of them have to fit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(memory // 8, _LARGEST_C_INT)
