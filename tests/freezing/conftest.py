import contextlib
import shutil

import pytest

from tests.faults.conftest import compiled_once, trained_once
from tests.freezing.tuning import set_up


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A folder with `base`, and the recipe's `run` on it, never interrupted: checkpoints 2 and 4. Do not change it."""
    return trained_once("tuned", set_up, tmp_path_factory)


@pytest.fixture
def project(tuned, tmp_path, tmp_path_factory):
    """The working directory: a copy of that folder, while the original is out of sight."""
    hidden = tuned.rename(tuned.with_name("hidden"))
    try:
        with contextlib.chdir(shutil.copytree(hidden, tmp_path / "project")), compiled_once(tmp_path_factory):
            yield tmp_path / "project"
    finally:
        hidden.rename(tuned)
