"""The package as users get it: outside the checkout, with its recipes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_installed_from_a_git_url_it_learns(tmp_path):
    """pip builds the wheel on the way."""
    site, source = tmp_path / "site", tmp_path / "source"
    for folder in ("llm_jax", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):  # The last could keep a source folder out.
        shutil.copy(ROOT / file, source)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=source, check=True)
    url = f"git+{source.as_uri()}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, url], check=True)
    shipped = {file.relative_to(ROOT) for file in ROOT.glob("configs/*/*.yaml")}
    assert {file.relative_to(site / "llm_jax") for file in site.glob("llm_jax/configs/*/*.yaml")} == shipped

    environment = os.environ | {"PYTHONPATH": str(site), "JAX_NUM_CPU_DEVICES": "1"}
    options = {"cwd": tmp_path, "env": environment, "check": True, "capture_output": True, "text": True}
    assert subprocess.run([sys.executable, "-c", "import llm_jax; print(llm_jax)"], **options).stdout.count(str(site))
    training = subprocess.run([site / "bin/llm-jax", "train", "steps=300"], **options)
    *_, ours, unigram = map(float, re.findall(r"held-out loss (?:of )?(\d+\.\d+)", training.stderr))
    assert ours < unigram - 0.5 and re.search(r"\[.*\]", training.stdout) and "No sample" not in training.stderr
    subprocess.run([site / "bin/llm-jax", "inspect", "runs/t5-tiny", "--html", "tree.html"], **options)
    assert (tmp_path / "runs/t5-tiny/checkpoints/300").is_dir()
    assert "<style>" in (tmp_path / "tree.html").read_text()


def test_help_does_not_start_jax():
    code = "import sys, llm_jax.cli.main; print({'jax', 'numpy', 'orbax', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"


@pytest.mark.slow
def test_a_plain_run_imports_no_experts_no_chat_and_no_peft(tmp_path):
    code = "import sys, llm_jax; llm_jax.train(*sys.argv[1:]); print(*sys.modules)"
    recipe = ("llama/tiny", "model.num_layers=1", "steps=1", "length=8", "batch_size=1", "data.tokenizer=bytes")
    (tmp_path / "corpus.txt").write_text("A few words. " * 100)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", code, *recipe, "data.train=corpus.txt"]
    modules = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
    features = re.compile(r"jinja2|llm_jax\.(ops\.experts|layers\.experts\.(experts|router)|.*\.chat|.*\.peft\.)")
    assert "llm_jax.layers.feed_forward" in modules
    assert [name for name in modules if features.match(name)] == []
