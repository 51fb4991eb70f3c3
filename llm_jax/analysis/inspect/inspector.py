"""`inspect`: how a model's parameters lie on a mesh, and what the model costs. It needs no devices and no weights."""

import math
from pathlib import Path
from typing import Any

import jax

from llm_jax import units
from llm_jax.analysis.inspect.frozen import in_one_tree, trained_parameters
from llm_jax.analysis.inspect.leaves import Leaf, live_leaves, numbered, planned_leaves
from llm_jax.analysis.inspect.report import Inspection
from llm_jax.analysis.plan.verdict import verdict
from llm_jax.analysis.subject import Subject, find_subject
from llm_jax.errors import UserError
from llm_jax.inference.language_model import LanguageModel
from llm_jax.models import costs
from llm_jax.models.build import active_parameter_count, annotated_params, parameter_count, sharded_dimensions
from llm_jax.ops.attention.mask import attention_pairs
from llm_jax.runs.run import Run
from llm_jax.settings.overrides import parse_overrides
from llm_jax.sharding.chips import MOST_DEVICES, Machine, find_machine
from llm_jax.sharding.mesh import MeshConfig
from llm_jax.storage import StorageError
from llm_jax.training.estimates.frozen import training_flops
from llm_jax.training.estimates.workload import as_on
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import FROZEN, State, annotated_state


def inspect(source: Any, *overrides: str, hardware: str | Path | None = None) -> Inspection:
    """Of a preset, a recipe, a run or a stored model with `key=value` overrides; or of a loaded model or live arrays.

    With `hardware`, such as v5e-64, it says whether a training step fits, and a mesh size of -1 takes what remains.
    """
    if not isinstance(source, str | Path | Recipe):
        if overrides or hardware:
            raise UserError("Live arrays are shown as they lie. To try another mesh, give the model's name or path.")
        return _inspect_live(source)
    changes = parse_overrides(overrides)
    machine = find_machine(hardware) if hardware else None
    subject = find_subject(source, changes, machine)
    recipe, notes = subject.recipe, list(subject.notes)
    if subject.auto_mesh:
        raise UserError("mesh=auto depends on the machine. `llm-jax plan` finds its sizes; give those instead.")
    saved = _saved_layout(subject, notes) if subject.kind == "run" and not (changes.get("mesh") or hardware) else {}
    mesh = saved["mesh"] if saved else _resolve(_wanted(subject, changes, machine), recipe, machine, notes).shape

    state = _state(recipe, machine, notes)

    def leaves(name: str) -> tuple[Leaf, ...]:
        specs = {path.removeprefix(f"{name}/"): spec for path, spec in saved.get("specs", {}).items()}
        return planned_leaves(state[name], mesh, specs)

    if not state["optimizer"]:
        notes.append("No optimizer state is counted: the optimizer has none, or was given in Python.")
    figures = _costs(recipe, knows_steps=subject.kind != "model" or "steps" in changes)
    return Inspection(
        name=subject.name,
        mesh=mesh,
        device_ids=numbered(mesh),
        parameters=parameter_count(recipe.model),
        leaves=in_one_tree(recipe, leaves("params"), leaves(FROZEN)) if recipe.freezes else leaves("params"),
        optimizer_leaves=leaves("optimizer"),
        costs=figures,
        cost_lines=_describe_costs(recipe, figures),
        notes=tuple(notes),
        verdict=verdict(recipe.replace(mesh=MeshConfig(**mesh)), machine) if machine else None,
        trained_parameters=trained_parameters(recipe) if recipe.freezes else None,
        active_parameters=active_parameter_count(recipe.model),
    )


def _state(recipe: Recipe, machine: Machine | None, notes: list[str]) -> State:
    """The type of frozen weights can depend on the chip."""
    if machine:
        with as_on(machine.chip):
            return annotated_state(recipe)
    if recipe.freezes and recipe.precision == recipe.frozen_precision == "auto":
        notes.append(
            "Frozen matrices are held in the type that a step computes in: float32 on a CPU, and bfloat16 on most "
            "accelerators. Name a machine (--hardware h100-1), or set frozen_precision."
        )
    return annotated_state(recipe)


def _inspect_live(source: Any) -> Inspection:
    config = source.config if isinstance(source, LanguageModel) else None
    leaves, ids = live_leaves(source.current_params() if config else source, config and annotated_params(config))
    parameters = parameter_count(config) if config else sum(math.prod(leaf.shape) for leaf in leaves)
    mesh = max((leaf.mesh for leaf in leaves), key=len)
    active = active_parameter_count(config) if config else None
    return Inspection("live arrays", mesh, ids, parameters, leaves, active_parameters=active)


def _saved_layout(subject: Subject, notes: list[str]) -> dict[str, Any]:
    run = Run(subject.recipe.run)
    for step in [subject.step] if subject.step else run.saved_steps():
        try:
            summary = run.read_summary(step)
            layout = {"mesh": MeshConfig.parse(summary["mesh"]).shape, "specs": dict(summary["specs"])}
        except StorageError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            notes.append(f"The checkpoint of step {step} is damaged, and was passed over.")
            continue
        notes.append(f"The mesh and the partition specs are those saved at step {step:,}.")
        return layout
    notes.append(f"With no whole checkpoint, the mesh is that of the run's {run.config_file.name}.")
    return {}


def _wanted(subject: Subject, changes: dict[str, Any], machine: Machine | None) -> MeshConfig:
    """With no machine to fill, the sizes that are given for a preset are its whole mesh."""
    if subject.kind == "preset" and not machine and changes.get("mesh"):
        return MeshConfig.parse(changes["mesh"])
    return subject.recipe.mesh


def _resolve(wanted: MeshConfig, recipe: Recipe, machine: Machine | None, notes: list[str]) -> MeshConfig:
    devices = math.prod(size for size in wanted.sizes if size != -1)
    if machine:
        devices = machine.devices
    elif -1 in wanted.sizes and jax.device_count() % devices == 0:
        devices = jax.device_count()
    if devices > MOST_DEVICES:
        raise UserError(
            f"{wanted} has {devices:,} devices, beyond the limit of {MOST_DEVICES:,}. Choose a smaller mesh."
        )
    mesh = wanted.resolve(devices, sharded_dimensions(recipe.model))
    if devices == 1 and not machine:
        notes.append("For a mesh, add its sizes (mesh.fsdp=8 mesh.tensor=8) or a machine (--hardware v5e-64).")
    if fault := mesh.undivided(recipe.sharded_dimensions):
        notes.append(f"To train on this mesh, change the batch: {fault}")
    return mesh


def _costs(recipe: Recipe, knows_steps: bool) -> dict[str, float]:
    """A token is one of a row's `length`: for an encoder-decoder, one of its inputs, as T5 counts them."""
    config = recipe.model
    parameters = active_parameter_count(config) or parameter_count(config)
    tokens = recipe.steps * recipe.batch_size * recipe.length if knows_steps else costs.CHINCHILLA_TOKENS * parameters
    flops = 6 * parameters * tokens
    optimal_parameters, optimal_tokens = costs.compute_optimal(flops)
    figures = {
        "training_flops_per_token": training_flops(recipe) / recipe.length,
        "tokens": tokens,
        "flops_6nd": flops,
        "petaflop_days": flops / costs.PETAFLOP_DAY,
        "tokens_per_parameter": tokens / parameters,
        "chinchilla_parameters": optimal_parameters,
        "chinchilla_tokens": optimal_tokens,
        "kv_cache_bytes_per_token": costs.kv_cache_bytes(config),
        "attention_pairs": attention_pairs(recipe.lengths[0]),
    }
    if config.window:
        figures["banded_attention_pairs"] = attention_pairs(recipe.lengths[0], config.window)
    return figures


def _describe_costs(recipe: Recipe, figures: dict[str, float]) -> tuple[tuple[str, str], ...]:
    config, (length, input_length) = recipe.model, recipe.lengths
    tokens, per_token, cache = (
        figures[key] for key in ("tokens", "training_flops_per_token", "kv_cache_bytes_per_token")
    )
    row = f"an input token, at lengths {input_length:,} and {length:,}" if input_length else f"at length {length:,}"
    six_nd = f"{figures['flops_6nd']:.3g} FLOPs = {units.figure(figures['petaflop_days'])} PF-days"
    if config.num_experts:
        six_nd += " for the active parameters"
    reasons = ["a token meets only one stack"] if input_length else []
    if recipe.freezes:
        reasons.append("frozen weights take no gradient")
    if reasons:
        six_nd += f"; {per_token * tokens:.3g} by the count above, as {' and '.join(reasons)}"
    optimum = f"{units.number(figures['chinchilla_parameters'])} on {units.number(figures['chinchilla_tokens'])} tokens"
    ratio = f"{units.figure(figures['tokens_per_parameter'])} {'an active' if config.num_experts else 'a'} parameter"
    ratio += f"; Chinchilla's optimum is {costs.CHINCHILLA_TOKENS}"
    if round(figures["tokens_per_parameter"]) != costs.CHINCHILLA_TOKENS:
        ratio += f" (for this 6ND, {optimum})"
    longest = f"{units.size(cache * config.max_length)} at {config.max_length:,} tokens"
    lines = [
        ("FLOPs a token", f"{per_token:.3g} forward and backward, {row}"),
        ("tokens", f"{units.number(tokens)}, or {ratio}"),
        ("6ND", six_nd),
        ("KV cache", f"{cache:,} bytes a token in 16 bits{', input or output' * bool(input_length)}; {longest}"),
    ]
    if config.window:
        banded, dense = figures["banded_attention_pairs"], figures["attention_pairs"]
        pairs = (
            f"{banded:,} in a banded layer (window {config.window}), {banded / dense:.3f} of a dense one's {dense:,}"
        )
        lines.append(("attention pairs", pairs))
    return tuple(lines)
