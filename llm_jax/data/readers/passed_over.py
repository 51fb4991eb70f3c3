"""What lies among a corpus's files and is not its text: notes about the data, and runs and models."""

import re

from llm_jax.data.readers.compression import plain_name
from llm_jax.storage import AnyPath

_PAPERS = "readme|licen[cs]e|copying|notice|citation|changelog"
_ABOUT_THE_DATA = re.compile(
    rf"""
    (?i:({_PAPERS})(\.\w\w)?(\.(md|txt|rst|html|cff|bib))?)
    | (.*[-_.])?(README|LICEN[CS]E)([-_.][A-Za-z][-\w.]*)?  # In capitals, also as part of a name: LICENSE-MIT.
    | _[^.]+  # Hadoop's and Spark's marks, such as _SUCCESS.
    | dataset_(info|infos|dict)\.json
    | (?i:.*\.(crc|md5|sha1|sha256) | (md5|sha\d+|check)sums?(\.txt)?)
    """,
    re.VERBOSE,
)
_TABLE_OF_ANY_NAME = re.compile(r".*\.(tsv|csv|jsonl|ndjson|parquet|arrow)")
_KEPT_BY_DATASETS = re.compile(r"state\.json|cache-[0-9a-f]{16}.*\.arrow")
# docs/formats.md has these layouts. Their owners lie in a layer above this one.
_WRITTEN_BY_A_RUN = ("config.yaml", "tokenizer", "checkpoints", "metrics.jsonl", "events", "frozen_base")
MARKS_OF_RUNS_AND_MODELS = ("checkpoints", "model.yaml", "config.json")  # Each has one of them.


def is_about_the_data(name: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(name)) and not _TABLE_OF_ANY_NAME.fullmatch(plain_name(name))


def is_kept_by_datasets(path: AnyPath) -> bool:
    """Beside the rows that it saves, that library keeps its state, and the results of any later `map` or `shuffle`."""
    if not _KEPT_BY_DATASETS.fullmatch(path.name):
        return False
    return (path.parent / "dataset_info.json").is_file() and any(path.parent.glob("*.arrow"))


def is_run(folder: AnyPath) -> bool:
    return (folder / "checkpoints").is_dir() and any((folder / name).exists() for name in ("config.yaml", ".lock"))


def is_written_by_a_run(name: str) -> bool:
    return name in _WRITTEN_BY_A_RUN


def is_model(folder: AnyPath) -> bool:
    """A saved model, or an export."""
    if (folder / "model.yaml").is_file() and (folder / "weights").is_dir():
        return True
    return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
