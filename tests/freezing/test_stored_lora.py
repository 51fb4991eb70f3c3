"""A LoRA run as it was first stored. The sample stands for users' files, so never write it again."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import llm_jax
from tests.faults.runs import losses
from tests.tiny_models import mesh_of

SAMPLE = Path(__file__).parents[1] / "stored/lora-1"


def test_it_finds_its_base_and_gives_its_score():
    lm = llm_jax.load(SAMPLE / "run", mesh_of())
    assert lm.score([("12 squared is", " 144.")]) == pytest.approx([-32.519156], abs=1e-4)


@pytest.mark.slow
def test_it_goes_on_as_if_it_had_never_stopped(tmp_path):
    with contextlib.chdir(shutil.copytree(SAMPLE, tmp_path / "sample")):
        llm_jax.train("run/config.yaml", "steps=4")
        np.testing.assert_allclose([loss for _, loss in losses()], [6.454297, 6.54702, 6.451416, 6.356544], atol=1e-4)
