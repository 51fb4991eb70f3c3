"""Scores the tasks of `eval.tasks` at each evaluation."""

from collections.abc import Callable

from jax.sharding import Mesh

from llm_jax import terminal
from llm_jax.inference.language_model import LanguageModel
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.training.execution import compute_type
from llm_jax.training.hooks.hook import FinishedStep, Hook
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import model_params

Score = Callable[[LanguageModel], dict[str, float]]


class Scoring(Hook):
    """The rows are encoded once, and have the same shapes each time, so only the first evaluation compiles."""

    def __init__(self, recipe: Recipe, mesh: Mesh, tokenizer: Tokenizer, score: Score) -> None:
        self._recipe, self._mesh, self._tokenizer, self._score = recipe, mesh, tokenizer, score

    def pauses_at(self, number: int) -> bool:
        return self._recipe.evaluates_at(number)

    def after_step(self, step: FinishedStep) -> None:
        if step.state is None or not self.pauses_at(step.number):
            return
        recipe, params = self._recipe, model_params(self._recipe, step.state)
        lm = LanguageModel(recipe.model, params, self._tokenizer, self._mesh, dtype=compute_type(recipe))
        figures = self._score(lm)
        step.metrics.update(figures)
        scores = {name: value for name, value in figures.items() if name.endswith("/score")}  # of a suite
        shown = "  ".join(f"{name} {value:.4g}" for name, value in (scores or figures).items())
        terminal.note(f"step {step.number:,}/{recipe.steps:,}  {shown}")
