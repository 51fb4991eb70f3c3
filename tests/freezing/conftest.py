import contextlib
import shutil

import pytest

import llm_jax
from tests.faults.conftest import _compiled_once
from tests.freezing.tuning import set_up


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A folder with `base`, and the recipe's `run` on it, never interrupted: checkpoints 2 and 4. Do not change it."""
    folder = tmp_path_factory.mktemp("tuned")
    set_up(folder)
    with contextlib.chdir(folder), _compiled_once(tmp_path_factory):
        llm_jax.train("recipe.yaml")
    return folder


@pytest.fixture
def project(tuned, tmp_path, tmp_path_factory):
    """The working directory: a copy of that folder, while the original is out of sight."""
    hidden = tuned.rename(tuned.with_name("hidden"))
    try:
        with contextlib.chdir(shutil.copytree(hidden, tmp_path / "project")), _compiled_once(tmp_path_factory):
            yield tmp_path / "project"
    finally:
        hidden.rename(tuned)
