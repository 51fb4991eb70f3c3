"""`llm-jax export`."""

from typing import Annotated

import typer


def export(
    model: Annotated[str, typer.Argument(help="A run directory, a Hugging Face folder or a Hub id.")],
    out_dir: Annotated[str, typer.Argument(help="A new or empty folder, on a disk or in a bucket.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's adapters alone, for peft, and do not merge them.")
    ] = False,
) -> None:
    """Write a model as a folder that transformers loads."""
    from llm_jax.inference import loading

    loading.export(model, out_dir, adapter=adapter)
