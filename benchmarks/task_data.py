"""Memory and time of a run's first and second start, by the rows of its task: python -m benchmarks.task_data

A start is a new process that opens the data as `train` does, and makes its first and its held-out batches. It builds no
model, whose memory would hide any growth. The memory is the peak of the resident sets of it and all its children, added
up. The rows are of made-up words, and the tokenizer is trained on them unless one is named.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CASES = ("pairs.jsonl", "pairs.csv", "pairs.parquet", "pairs.json", "chat.jsonl")
_WORDS = 20_000
_ROW_GROUP = 50_000


class Start(NamedTuple):
    mib: float
    seconds: float
    cpu_seconds: float


def made_up_rows(count: int, chat: bool) -> Iterator[dict[str, Any]]:
    """About 30 words each. A conversation has one answer or two."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucm", k=draw.randint(2, 8))) for _ in range(_WORDS)]
    frequencies = list(itertools.accumulate(1 / rank for rank in range(1, _WORDS + 1)))

    def text(most: int) -> str:
        return " ".join(draw.choices(words, cum_weights=frequencies, k=draw.randint(1, most)))

    for _ in range(count):
        if chat:
            roles = ["user", "assistant"] * draw.randint(1, 2)
            yield {"messages": [{"role": role, "content": text(19)} for role in roles]}
        else:
            yield {"input": text(45), "target": text(13)}


def write_table(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        groups = iter(lambda: list(itertools.islice(rows, _ROW_GROUP)), [])
        tables = map(pyarrow.Table.from_pylist, groups)
        first = next(tables)
        with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(itertools.chain([["input", "target"]], (row.values() for row in rows)))
        elif path.suffix == ".json":  # One array, in one line.
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def open_as_train_does(overrides: list[str]) -> None:
    import llm_jax

    llm_jax.configure_process()
    data = llm_jax.open_data("llama/tiny", "objective.name=text_to_text", "length=512", "batch_size=32", *overrides)
    data.held_out_batches()
    for step in range(1, 11):
        data.batch(step)


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                # Between its fork and its exec, a child shows its parent's memory as its own.
                if process == root or process.cmdline() != psutil.Process(process.ppid()).cmdline():
                    total += process.memory_info().rss
    return total


def measure_start(overrides: list[str], cache: Path) -> Start:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    hub = os.environ.get("HF_HOME") or str(Path("~/.cache/huggingface").expanduser())
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": hub}
    command = [sys.executable, "-m", "benchmarks.task_data", "--open", *overrides]
    began, cpu_before, peak = time.perf_counter(), cpu_seconds(), 0
    with tempfile.TemporaryFile() as said, psutil.Popen(command, env=environment, stderr=said) as child:
        while child.poll() is None:
            peak = max(peak, resident_bytes(child))
            time.sleep(0.05)
        if child.returncode:
            said.seek(0)
            raise SystemExit(said.read().decode())
    return Start(peak / 2**20, time.perf_counter() - began, cpu_seconds() - cpu_before)


def measure_case(case: str, counts: list[int], tokenizer: str) -> None:
    chat = case.startswith("chat")
    starts: dict[int, list[Start]] = {}
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            table = Path(scratch, case)
            write_table(table, made_up_rows(count, chat))
            overrides = [f"data.train={table}", f"data.tokenizer={tokenizer}", *(["data.task=chat"] if chat else [])]
            starts[count] = [measure_start(overrides, Path(scratch, "cache")) for _ in range(2)]
        cells = [f"{mib:5,.0f} MiB {seconds:6.1f} s {cpu:6.1f} CPU-s" for mib, seconds, cpu in starts[count]]
        print(f"{case:<14}{count:>10,} rows   first {cells[0]}   second {cells[1]}", flush=True)
    if len(counts) > 2:
        fewest, middle, most = (starts[count] for count in (counts[0], *counts[-2:]))
        first, second = (large.mib / small.mib - 1 for small, large in zip(middle, most, strict=True))
        print(
            f"{case}: from {counts[-2]:,} to {counts[-1]:,} rows, memory grows by {first:.0%} at the first start and "
            f"{second:.0%} at the second, which takes {most[1].seconds - fewest[1].seconds:+.1f} s "
            f"({most[1].cpu_seconds - fewest[1].cpu_seconds:+.1f} CPU-s) against {counts[0]:,} rows",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="bpe:8192")
    parser.add_argument("--open", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.open:
        open_as_train_does(options.open)
        return
    for case in options.only:
        measure_case(case, sorted(options.rows), options.tokenizer)


if __name__ == "__main__":
    main()
