"""A run's own evaluation, repeated for a stored checkpoint."""

from pathlib import Path

import jax

from llm_jax import terminal
from llm_jax.arguments import as_path
from llm_jax.errors import UserError
from llm_jax.inference.language_model import LanguageModel
from llm_jax.runs.base import run_address
from llm_jax.runs.stored_model import open_model
from llm_jax.settings.overrides import parse_overrides
from llm_jax.sharding import compilation_cache
from llm_jax.sharding.mesh import make_mesh
from llm_jax.training.auto.step_settings import settings_to_try
from llm_jax.training.execution import compute_type, execution_of
from llm_jax.training.hooks.evaluating import HeldOutLoss
from llm_jax.training.recipes.loading import read_recipe
from llm_jax.training.recipes.recipe_data import open_training_data
from llm_jax.training.recipes.resume import stored_recipe
from llm_jax.training.scores.tasks import ScoredTasks


def evaluate_run(model: str | Path, *overrides: str) -> dict[str, float]:
    """The `step`, the `eval_loss` and the figures of `eval.tasks`, as training logs them, of a run or a checkpoint.

    Overrides are `key=value`, for another mesh or for data that has moved.
    """
    name = as_path("model", model, "a run directory, RUN@STEP or RUN@best")
    address = run_address(name)
    if address is None:
        raise UserError(f"{name} is not a run, so it has no evaluation of its own. Give --data, and a --task.")
    stored_model, config = open_model(name), address.read_config()
    changes = parse_overrides(overrides)
    if "model" in changes:
        raise UserError("A checkpoint's model cannot be changed here. Remove the overrides of model.")
    as_trained = stored_recipe(config | {"run_dir": str(address.run), "imports": ()}, name)
    recipe, _ = read_recipe(as_trained, changes)
    compilation_cache.keep_only_if_shared()
    mesh = make_mesh(recipe.mesh.resolve(jax.device_count(), recipe.sharded_dimensions))
    with jax.set_mesh(mesh):
        data = open_training_data(recipe, config)
        if data.fingerprint != config["fingerprints"]["data"]:
            terminal.warn(f"This is not the data that {address.run} was trained on, so the held-out rows may differ.")
        tasks = ScoredTasks(recipe, data.tokenizer, data.reader_version)
        settled = settings_to_try(recipe, mesh)[0]
        params = stored_model.params(mesh)
        loss = HeldOutLoss(settled, execution_of(settled), mesh, data).of(params)
        scores = tasks.score(LanguageModel(recipe.model, params, data.tokenizer, mesh, dtype=compute_type(recipe)))
    assert stored_model.step is not None
    return {"step": stored_model.step, "eval_loss": loss, **scores}
