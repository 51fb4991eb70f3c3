import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

import gc
import importlib.metadata
import signal
import sys

import pytest

from tests.buckets import loopback

loopback.guard()


def pytest_configure(config):
    """Tiny models take longer to compile than to run. Real ones, in the other suites, keep the optimiser."""
    if os.environ["JAX_PLATFORMS"] == "cpu" and config.option.markexpr.startswith(("not reference", "bucket")):
        flags = ["--xla_backend_optimization_level=0"]
        if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones lack these quicker emitters.
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    gc.set_threshold(200_000)  # Tracing makes millions of objects, and JAX's caches keep them.


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_as_at_a_terminal():
    """A shell starts a background job with SIGINT ignored, which the processes that tests start would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Prepared data goes to a scratch folder. Downloaded models stay where they are."""
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def command(capsys):
    """Runs `llm-jax` with these arguments in this process, and gives (status, stdout, stderr)."""
    from llm_jax.cli.main import main

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        sys.stderr.flush()
        return ending.value.code, *capsys.readouterr()

    return run
