"""What more experts cost a step on an H100, by the compiler and `kernel_times`.

`python -m benchmarks.experts [RECIPE ...]` needs the `cuda` extra, but no GPU. The loops over the tiles have no fixed
length, so each expert is given the tiles of an even load, and one more for what is left over.
"""

import argparse
import os

from llm_jax import configure_process

# Each has 4,096 tokens for each of 64 experts, in its shorter stack.
RECIPES = (
    "mixtral/8x7b model.num_layers=1 model.d_model=2048 model.d_ff=7168 batch_size=32 length=4096",
    "gpt3/small model.num_layers=2 model.window=null model.experts_per_token=1 batch_size=256 length=1024",
)
ONE_GPU = ("mesh.expert=1", "microbatches=1", "remat=full")
DISPATCHES = {"dropless": "model.capacity_factor=null", "capacity 1.25": "model.capacity_factor=1.25"}
COLUMNS = ("recipe", "dispatch", "experts", "products, ms", "of which the experts'", "other kernels, ms")


def milliseconds(*words: str) -> tuple[float, float, float]:
    """In all products, in the experts' own, and in other kernels."""
    from benchmarks.described_gpus import h100_mesh, without_cudnn
    from benchmarks.kernel_times import kernel_seconds
    from llm_jax import load_recipe
    from llm_jax.analysis.plan.compiled import with_trip_counts
    from llm_jax.training.step import trace_train_step

    recipe = load_recipe(*words, *ONE_GPU)
    recipe = recipe.replace(mesh=recipe.mesh.resolve(1, recipe.sharded_dimensions))
    with without_cudnn():
        hlo = trace_train_step(recipe, h100_mesh(recipe, 1)).lower().compile().as_text()
    hlo = with_trip_counts(hlo, recipe, "h100-1")
    without_tiles = "\n".join(line for line in hlo.splitlines() if not ("__cublas" in line and "each_tile" in line))
    seconds = kernel_seconds(hlo)
    in_tiles = seconds["products"] - kernel_seconds(without_tiles)["products"]
    return 1000 * seconds["products"], 1000 * in_tiles, 1000 * seconds["other"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, help="each with its overrides, in one argument")
    parser.add_argument("--experts", type=int, nargs="+", default=(8, 64))
    options = parser.parse_args()
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    configure_process()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for recipe in options.recipes:
        name, *words = recipe.split()
        for dispatch, key in DISPATCHES.items():
            for count in options.experts:
                figures = milliseconds(name, *words, key, f"model.num_experts={count}")
                print(f"| {name} | {dispatch} | {count} | {' | '.join(f'{ms:.1f}' for ms in figures)} |", flush=True)


if __name__ == "__main__":
    main()
