"""What a run prints before its first step."""

from jax.sharding import Mesh

from llm_jax import terminal
from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.models.build import describe_parameters
from llm_jax.sharding.target import device_kind, has_fast_float8
from llm_jax.training.auto.kernels import KernelChoice, describe_kernels
from llm_jax.training.execution import compute_type
from llm_jax.training.recipes.recipe import Recipe


def introduce(recipe: Recipe, mesh: Mesh, data: TrainingData, kernels: dict[str, KernelChoice]) -> None:
    float8 = "float8 products in " if recipe.precision == "float8" else ""
    layout = " ".join(f"{name}={size}" for name, size in mesh.shape.items())
    lines = [
        ("run", recipe.run_dir),
        ("parameters", describe_parameters(recipe.model)),
        ("mesh", f"{layout} on {mesh.size} x {mesh.devices.flat[0].device_kind}"),
        ("precision", f"{float8}{compute_type(recipe)} over float32 weights"),
        *(("attention", line) for line in describe_kernels(kernels)),
        *data.describe(recipe.steps),
    ]
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        terminal.note(f"{label:<{width}}  {text}")
    if float8 and not has_fast_float8():
        terminal.warn(f"This {device_kind()} has no float8 units, so precision=float8 is only simulated, and slower.")
    for key in ("warmup_steps", "cooldown_steps"):
        count = getattr(recipe.optimizer, key)
        if count > recipe.steps:
            terminal.warn(f"optimizer.{key} = {count:,} is more than steps, so the rate never reaches its peak.")
