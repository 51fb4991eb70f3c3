import json

import jax
import pytest

from llm_jax.analysis.check import kernels, report, steps
from llm_jax.ops.attention import blocked, plain
from llm_jax.sharding import hardware
from tests.faults.runs import Process


def assert_passed(result, devices):
    found = json.loads(result[1])
    assert result[0] == 0 and found["ok"] and len(found["devices"]) == devices
    assert found["kernels"] and all(0 < kernel["error"] < 1e-4 and kernel["ok"] for kernel in found["kernels"])
    assert len(found["collectives"]) == (4 if devices > 1 else 0)
    assert [step["name"] for step in found["steps"] if step["tokens_per_second"] > 0] == ["t5", "gpt3", "llama"]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 8])
def test_check_passes_with_no_network(devices):
    with Process("check", "--json", devices=devices, HF_HUB_OFFLINE="1") as check:
        assert_passed(check.result(), devices)


@pytest.mark.slow
def test_a_wrong_kernel_fails_the_check_and_the_rest_is_still_tried(command, monkeypatch):
    monkeypatch.setattr(blocked, "attention", lambda *arrays, scale: plain.attention(*arrays, 1.01 * scale))
    monkeypatch.setattr(kernels, "_FOR_BLOCKED", ["T5 cross"])
    monkeypatch.setattr(steps, "_ON_A_CPU", {"llama": ("llama/tiny model.vocab_size=2048 model.num_layers=1", 1)})
    monkeypatch.setattr(report, "unused_accelerators", lambda: ["An idle GPU."])
    status, out, err = command("check")
    assert status == 1 and "A check failed" in err
    assert "8 × cpu" in out and "! An idle GPU." in out and "FAILED: it differs from plain attention" in out
    assert out.count(" ok\n") == 5  # four collectives and the step


@pytest.mark.parametrize(
    ("files", "variables", "words"),
    [
        (["nvidiactl"], {}, []),
        (["nvidia0"], {}, ["NVIDIA GPU that JAX does not use", "`cuda12`"]),
        (["nvidia0"], {"JAX_PLATFORMS": "cpu"}, ["Unset JAX_PLATFORMS"]),
        (["nvidia0"], {"CUDA_VISIBLE_DEVICES": ""}, []),
        (["kfd"], {}, ["AMD GPU"]),
    ],
)
def test_an_accelerator_that_jax_does_not_use_is_named(tmp_path, monkeypatch, files, variables, words):
    jax.devices()  # JAX starts before its variables change.
    monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in files:
        (tmp_path / name).touch()
    messages = hardware.unused_accelerators()
    assert len(messages) == bool(words) and all(word in messages[0] for word in words)
