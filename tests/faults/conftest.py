import contextlib
import shutil

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import llm_jax
from tests.faults.runs import set_up


@contextlib.contextmanager
def compiled_once(tmp_path_factory):
    """These tests train one model many times. JAX started before the command could switch its cache on."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


def trained_once(name, set_up, tmp_path_factory):
    """A folder that `set_up` has filled, and in which its recipe.yaml has been trained."""
    folder = tmp_path_factory.mktemp(name)
    set_up(folder)
    with contextlib.chdir(folder), compiled_once(tmp_path_factory):
        llm_jax.train("recipe.yaml")
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory):
    """The working directory, with recipe.yaml and corpus.txt."""
    set_up(tmp_path)
    with contextlib.chdir(tmp_path), compiled_once(tmp_path_factory):
        yield tmp_path


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The recipe's run, never interrupted: checkpoints 2, 4 and 6. Do not change it."""
    return trained_once("whole", set_up, tmp_path_factory) / "run"


@pytest.fixture
def run(whole, folder):
    """A copy of it, as the recipe's run_dir."""
    return shutil.copytree(whole, folder / "run")


@pytest.fixture
def unfinished(run):
    """The same, as if killed just before its last checkpoint."""
    shutil.rmtree(run / "checkpoints" / "6")
    return run


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_, **__: pytest.fail("The step was compiled."))
