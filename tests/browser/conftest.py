"""A real Chromium that can open nothing but files, and the pages that it is shown."""

import contextlib
import io
import json
import os
import shutil
from typing import NamedTuple

import pytest

from tests.faults.runs import set_up

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
NO_NETWORK = ("--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND")


class Written(NamedTuple):
    file: object
    report: dict  # what --json printed


def run_command(*arguments):
    from llm_jax.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    assert ending.value.code == 0
    return out.getvalue()


def write_page(file, *arguments):
    return Written(file, json.loads(run_command("inspect", *arguments, "--html", file, "--json")))


@pytest.fixture(scope="session")
def pod(tmp_path_factory):
    """512 devices, with 256 on one axis and an axis of size 1. The model has biases, and does not fit."""
    file = tmp_path_factory.mktemp("pod") / "page.html"
    return write_page(file, "gpt3-175b", "mesh={data: 2, fsdp: 256, tensor: 1}", "--hardware", "2xv5e-256")


@pytest.fixture(scope="session")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    set_up(folder)
    with contextlib.chdir(folder):
        run_command("train", "recipe.yaml", "steps=1", "mesh={data: 2, fsdp: 2, tensor: 2}")
        return write_page(folder / "page.html", "run")


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    """32 devices along all five axes. The model has experts, and adapters beside its frozen weights."""
    file = tmp_path_factory.mktemp("sparse") / "page.html"
    mesh = "mesh={data: 2, fsdp: 2, expert: 2, sequence: 2, tensor: 2}"
    return write_page(file, "mistral/7b", "model.num_experts=8", "lora.targets=query", mesh, "--hardware", "h100-32")


@pytest.fixture(params=["pod", "saved_run", "sparse"])
def written(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the browser extra")
    program = os.environ.get("LLM_JAX_TEST_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if not program:
        pytest.skip("needs Chromium on the PATH, or its path in LLM_JAX_TEST_BROWSER")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=program, args=["--disable-gpu", *NO_NETWORK])
        yield chromium
        chromium.close()


@pytest.fixture
def show(browser):
    """Opens a file. The test fails if a script does, or if the page asks for anything else."""
    pages, faults = [], []

    def open_file(file, width=1140, height=800, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
        pages.append(page)
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_file
    for page in pages:
        page.close()
    assert faults == []
