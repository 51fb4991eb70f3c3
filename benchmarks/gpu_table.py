"""What `auto` takes for each paper's recipe on the fewest H100s, and the compiler's word on whether it fits.

`python -m benchmarks.gpu_table [RECIPE ...]` needs the `cuda` extra, but no GPU. It fails if a step does not fit.
"""

import argparse
import os
import time

from llm_jax import UserError, configure_process

COUNTS = (1, 2, 4, 8, 16, 32, 64)
COLUMNS = ("recipe", "H100s", "remat", "microbatches", "layers", "estimate, GiB", "compiler, GiB", "compiling, s")
_NOT_A_PAPERS = ("finetune/", "/tiny", "/shakespeare")


def _row(words: list[str], counts: list[int]) -> tuple[list[object], bool]:
    """The cells, and whether the step fits."""
    from benchmarks.described_gpus import h100_mesh, without_cudnn
    from llm_jax import load_recipe
    from llm_jax.sharding.chips import CHIPS, GIB
    from llm_jax.sharding.mesh import MeshConfig
    from llm_jax.training import compilation
    from llm_jax.training.auto.step_settings import settings_to_try
    from llm_jax.training.estimates.peak_memory import peak_bytes, usable_bytes
    from llm_jax.training.estimates.workload import Choice, Share, Workload
    from llm_jax.training.step import trace_train_step

    recipe, chip, name = load_recipe(*words), CHIPS["h100"], " ".join(words)
    for count in counts:
        try:
            mesh = h100_mesh(recipe, count)
        except UserError:  # The recipe's mesh needs more devices.
            continue
        chosen = settings_to_try(recipe, mesh)[0]
        choice = Choice.on(MeshConfig(**mesh.shape), chosen.remat, chosen.microbatches)
        share = Share(Workload.of(recipe, chip), choice)
        if peak_bytes(share) <= usable_bytes(chip):
            start = time.perf_counter()
            with without_cudnn():
                compiled = compilation.peak_bytes(trace_train_step(recipe, mesh).lower().compile())
            settings = [chosen.remat, chosen.microbatches, "scanned" if share.scanned else "unrolled"]
            figures = [f"{peak_bytes(share) / GIB:.1f}", f"{compiled / GIB:.1f}", round(time.perf_counter() - start)]
            return [name, count, *settings, *figures], compiled <= chip.memory
    return [name, f"over {counts[-1]}", *[""] * (len(COLUMNS) - 2)], True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="each with its overrides, if any, in one argument")
    parser.add_argument("--gpus", type=int, nargs="+", default=COUNTS, help="the numbers to try")
    options = parser.parse_args()
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    configure_process()  # The scheduler's flag changes the peak.
    from llm_jax.training.recipes.files import shipped_recipes

    papers = [name for name in shipped_recipes() if not any(part in name for part in _NOT_A_PAPERS)]
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    too_large = []
    for name in options.recipes or papers:
        cells, fits = _row(name.split(), options.gpus)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        if not fits:
            too_large.append(name)
    if too_large:
        raise SystemExit(f"These do not fit: {', '.join(too_large)}")


if __name__ == "__main__":
    main()
