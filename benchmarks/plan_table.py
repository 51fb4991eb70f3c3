"""Holds `plan` on H100s against the GPU compiler, and prints the tables of docs/plan.md.

    python -m benchmarks.plan_table [WORK...]          plans and compiles; needs the `cuda` extra, but no GPU
    python -m benchmarks.plan_table --store [WORK...]  also keeps the compiler's figures, which the tests read
    python -m benchmarks.plan_table --stored           today's estimates beside the kept figures, with no compiler

The status is 1 if an estimate is further off than the manual says.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import llm_jax
from benchmarks.kernel_times import kernel_seconds
from llm_jax import units
from llm_jax.analysis.plan.compiled import with_trip_counts
from llm_jax.analysis.plan.layout import Layout
from llm_jax.analysis.subject import find_subject
from llm_jax.models.costs import training_flops
from llm_jax.process import GPU_MEMORY_SHARE
from llm_jax.settings.overrides import parse_overrides
from llm_jax.sharding.axes import OPTIONAL
from llm_jax.sharding.chips import CHIPS, GIB, MEMORY_SHARE_VARIABLES, find_machine
from llm_jax.training.estimates.workload import Choice, Share, Workload

STORED = Path(__file__).parents[1] / "tests/analysis/compiled_for_h100s.json"
TOLERANCES = {"peak_bytes": 0.1, "products": 0.2, "other": 0.2, "traffic_bytes": 0.2}
COLUMNS = ("work", "H100s", "layout", "peak, GiB", "products, s", "other kernels, s", "sent, GiB")


class Work(NamedTuple):
    words: str  # a recipe and its overrides
    gpus: int


# What the estimates count, and their constants, were chosen on these, in several layouts.
FITTED = {
    "t5-glu": Work("t5/glu", 1),
    "t5-11b": Work("t5/11b scan_layers=true", 32),
    "gpt3-small": Work("gpt3/small", 8),
    "gpt3-6.7b": Work("gpt3/6.7b", 32),
    "llama-1b": Work("llama3.2/1b batch_size=8 length=2048", 1),
    "llama-8b": Work("llama3/8b", 8),
    "llama-70b": Work("llama2/70b", 64),
    "lora-8b": Work("llama3/8b lora.rank=8 batch_size=4 length=4096 remat=full", 1),
    "lora-70b": Work("llama3/70b lora.rank=16 batch_size=32 length=4096 remat=full microbatches=2 mesh.fsdp=8", 8),
    "frozen-layers": Work("llama3.2/1b model.num_layers=6 freeze=embedding,layers/0-3 batch_size=8 length=2048", 1),
    "lora-13b": Work(
        "llama2/13b lora.rank=64 lora.targets=query,value batch_size=16 scan_layers=true remat=projections", 4
    ),
    "mixtral": Work("mixtral/8x7b batch_size=64 length=4096", 32),
    "long-t5": Work(
        "t5/1.1-large batch_size=2 length=16384 scan_layers=true remat=none mesh.fsdp=2 mesh.sequence=4", 8
    ),
}
# Nothing was chosen on these.
HELD_OUT = {
    "t5-small": Work("t5/1.1-small", 2),
    "t5-xxl": Work("t5/1.1-xxl scan_layers=true", 64),
    "gpt3-medium": Work("gpt3/medium", 1),
    "gpt3-175b": Work("gpt3/175b", 64),
    "llama-3b": Work("llama3.2/3b", 4),
    "llama-7b": Work("llama2/7b", 16),
    "llama-33b": Work("llama/33b", 16),
    "frozen-encoder": Work(
        "t5/1.1-base model.num_layers=4 model.num_encoder_layers=4 freeze=encoder,embedding batch_size=128", 1
    ),
    "long-8b": Work("llama3.1/8b batch_size=2 length=131072", 16),
    "long-8b-full": Work("llama3.1/8b batch_size=2 length=131072 remat=full", 16),
    "long-qwen": Work("qwen2-7b batch_size=1 length=65536 scan_layers=true mesh.sequence=8", 8),
    "mixtral-8-layers": Work("mixtral/8x7b model.num_layers=8 batch_size=24 length=4096 mesh.expert=4", 8),
    "mixtral-22b": Work("mixtral/8x22b batch_size=128 length=4096", 128),
}
WORKS = FITTED | HELD_OUT


class Published(NamedTuple):
    peer: str
    words: str
    hardware: str
    layout: Choice  # the nearest of ours
    step_seconds: float


def _by_its_mfu(peer: str, preset: str, mfu: float) -> Published:
    """A run on one H100, of which only the MFU is known."""
    rows, length = 8, 2048
    seconds = rows * training_flops(llm_jax.preset(preset), length) / (mfu * CHIPS["h100"].flops)
    return Published(peer, f"{preset} batch_size={rows} length={length}", "h100-1", Choice(1, 1, 1, "none", 1), seconds)


_GPT2 = "gpt3/small model.window=null model.max_length=1024 batch_size=64 length=1024"
_LLAMA3 = "llama3.1/8b batch_size=16 length=8192"
_SHARDED = Choice(1, 8, 1, "attention", 1)
PUBLISHED = (
    Published("llm.c", _GPT2, "h100-1", Choice(1, 1, 1, "none", 1), 64 * 1024 / 468_000),
    _by_its_mfu("llmq", "qwen2-0.5b", 0.47),
    _by_its_mfu("llmq", "qwen2-1.5b", 0.57),
    _by_its_mfu("llmq", "qwen2-7b", 0.6),
    Published("torchtitan", _LLAMA3, "h100-8", _SHARDED, 2 * 8192 / 6667),
    Published("torchtitan", f"{_LLAMA3} precision=float8", "h100-8", _SHARDED, 2 * 8192 / 8532),
    Published("MaxText", "llama2/7b batch_size=32", "h100-8", Choice(1, 8, 1, "projections", 1), 4 * 4096 / 11_361),
    Published(
        "NVIDIA's T5X",
        "t5/1.1-xl batch_size=2016 precision=float8",
        "h100-144",
        Choice(144, 1, 1, "none", 1),
        14 / 50.4,
    ),
    Published("nanoT5", "t5/1.1-base batch_size=128 attention=plain", "a100-1", Choice(1, 1, 1, "none", 2), 0.56),
)


def estimate(words: str, hardware: str, choice: Choice) -> Layout:
    source, *overrides = words.split()
    recipe, machine = find_subject(source, parse_overrides(overrides)).recipe, find_machine(hardware)
    return Layout.of(Share(Workload.of(recipe, machine.chip), choice), machine)


def compile_best(work: Work) -> dict[str, Any]:
    plan = llm_jax.plan(*work.words.split(), hardware=f"h100-{work.gpus}", verify=True)
    best = plan.layouts[0]
    assert best.compiled
    hlo = with_trip_counts(best.compiled.hlo, best.apply(plan.recipe), plan.machine.name)
    return {
        **work._asdict(),
        "layout": list(Choice.on(best.mesh, best.remat, best.microbatches)),
        "peak_bytes": best.compiled.peak_bytes,
        **{kind: round(seconds, 5) for kind, seconds in kernel_seconds(hlo).items()},
        "traffic_bytes": sum(best.compiled.traffic.values()),
    }


def errors(compiled: dict[str, Any]) -> dict[str, float]:
    """Of today's estimates for the same layout, as shares of the compiler's figures."""
    layout = estimate(compiled["words"], f"h100-{compiled['gpus']}", Choice(*compiled["layout"]))
    estimates = {
        "peak_bytes": layout.peak_bytes,
        "products": layout.seconds["compute"],
        "other": layout.seconds["memory"],
        "traffic_bytes": sum(layout.traffic.values()),
    }
    return {key: (value - compiled[key]) / (compiled[key] or 1) for key, value in estimates.items()}


def read_stored() -> dict[str, dict[str, Any]]:
    return json.loads(STORED.read_text())


def store(name: str, compiled: dict[str, Any]) -> None:
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in (read_stored() | {name: compiled}).items()]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _print_header(*columns: str) -> None:
    _print_row(*columns)
    print(f"{'|---' * len(columns)}|")


def _describe(layout: Choice) -> str:
    others = "".join(f" × {name} {size}" for name, size in layout.shape.items() if name in OPTIONAL)
    return f"{layout.data} × {layout.fsdp} × {layout.tensor}{others}, {layout.remat}, {layout.microbatches}"


def _print_published() -> None:
    _print_header("peer", "work", "machine", "layout", "published, s", "estimate, s", "error")
    for run in PUBLISHED:
        seconds = estimate(run.words, run.hardware, run.layout).step_seconds
        figures = f"{run.step_seconds:.3g}", f"{seconds:.3g}", f"{seconds / run.step_seconds - 1:+.0%}"
        _print_row(run.peer, f"`{run.words}`", run.hardware, _describe(run.layout), *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"by default all of: {', '.join(WORKS)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--store", action="store_true")
    mode.add_argument("--stored", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"no such work: {', '.join(unknown)}")
    os.environ[MEMORY_SHARE_VARIABLES[0]] = GPU_MEMORY_SHARE
    _print_header(*COLUMNS)
    failed = False
    for name in options.works or WORKS:
        compiled = read_stored()[name] if options.stored else compile_best(WORKS[name])
        if options.store:
            store(name, compiled)
        off = errors(compiled)
        scales = {"peak_bytes": GIB, "traffic_bytes": GIB}
        figures = [f"{units.figure(compiled[key] / scales.get(key, 1))} ({off[key]:+.0%})" for key in off]
        _print_row(f"`{compiled['words']}`", compiled["gpus"], _describe(Choice(*compiled["layout"])), *figures)
        failed |= any(abs(off[key]) > tolerance for key, tolerance in TOLERANCES.items())
    print()
    _print_published()
    sys.exit(failed)


if __name__ == "__main__":
    main()
