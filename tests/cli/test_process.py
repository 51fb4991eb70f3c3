"""The settings that the commands give their process."""

import os
import platform
import subprocess
import sys

import pytest

from llm_jax import process

FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
LIBC, LIBC_VERSION = platform.libc_ver()
HAS_RECENT_GLIBC = LIBC == "glibc" and [int(part) for part in LIBC_VERSION.split(".")] >= [2, 35]
# The block is never written to, so it takes addresses and no memory.
ADDRESSES_KEPT = """
import sys, numpy, psutil
from llm_jax import process

process.keep_freed_memory()
before = psutil.Process().memory_info().vms
block = numpy.empty(int(sys.argv[1]), numpy.uint8)
del block
print(psutil.Process().memory_info().vms - before)
"""


@pytest.fixture
def configured(monkeypatch):
    def configure(**variables):
        monkeypatch.setattr(os, "environ", variables)
        process.configure_process()
        monkeypatch.undo()
        return variables

    return configure


def test_this_jax_knows_every_flag(configured):
    """It aborts on one that it does not know. CI runs this with the oldest and the newest JAX."""

    def status(flags):
        command = [sys.executable, "-c", "import jax; jax.jit(abs)(1)"]
        return subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}, capture_output=True).returncode

    assert status(configured()["XLA_FLAGS"]) == 0
    assert status("--xla_gpu_no_such_flag=1") != 0


def test_what_the_user_has_set_wins(configured):
    flags = configured(XLA_FLAGS="--xla_gpu_enable_triton_gemm=true")["XLA_FLAGS"].split()
    assert [flag for flag in flags if "triton_gemm" in flag] == ["--xla_gpu_enable_triton_gemm=true"]
    assert "--xla_gpu_enable_latency_hiding_scheduler=true" in flags
    assert configured(XLA_FLAGS="flags.txt")["XLA_FLAGS"] == "flags.txt"
    assert configured()[FRACTIONS[0]] == "0.9"
    for name in FRACTIONS:
        assert [value for key, value in configured(**{name: "0.5"}).items() if key in FRACTIONS] == ["0.5"]


@pytest.mark.skipif(not HAS_RECENT_GLIBC, reason="The limit on kept blocks needs glibc 2.35.")
@pytest.mark.parametrize(("size", "blocks_kept"), [(2**27, 1), (2**31, 0)])
def test_a_freed_block_is_kept_unless_it_is_huge(size, blocks_kept):
    unset = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    kept = subprocess.check_output([sys.executable, "-c", ADDRESSES_KEPT, str(size)], env=unset)
    assert round(int(kept) / size) == blocks_kept
