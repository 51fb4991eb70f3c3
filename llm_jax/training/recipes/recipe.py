"""The recipe: every setting of a run. docs/recipes.md lists the keys."""

import operator
import re
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import pydantic

from llm_jax import storage
from llm_jax.data.config import DataConfig
from llm_jax.errors import unknown
from llm_jax.models.build import sharded_dimensions
from llm_jax.models.config import ModelConfig
from llm_jax.models.freezing.config import LoraConfig, Names
from llm_jax.models.freezing.partition import Partition, partition_of
from llm_jax.objectives.base import BatchShapes, Objective, RowSpec
from llm_jax.objectives.mixture import Mixture
from llm_jax.ops.attention import Kernel
from llm_jax.ops.recompute import Remat
from llm_jax.optimizers.base import Optimizer
from llm_jax.settings.durations import Duration, StepsOrDuration
from llm_jax.settings.imports import module_list
from llm_jax.settings.named import spelling
from llm_jax.settings.schema import Count, Idle, NonNegative, Settings, Size
from llm_jax.sharding.mesh import Dimensions, MeshConfig
from llm_jax.storage import AnyPath
from llm_jax.training.recipes.scored_tasks import EvalConfig

# Far above real use. Past them, even the check of what fits in memory would take long, or an int32 would overflow.
_WIDTHS = ("d_model", "d_ff", "num_heads", "head_dim", "vocab_size", "window", "relative_buckets")
LIMITS = {
    "steps": 2**31 - 1,
    **dict.fromkeys(("model.num_layers", "model.num_encoder_layers"), 4096),
    **dict.fromkeys((f"model.{name}" for name in _WIDTHS), 2**24),
    **dict.fromkeys(("batch_size", "length", "objective.target_length"), 2**24),
    **dict.fromkeys(("model.max_length", "model.relative_max_distance"), 2**30),
}
AUTO_KEYS = ("remat", "microbatches")
FREEZING_KEYS = ("lora", "freeze", "frozen_precision")


class CheckpointConfig(Settings):
    every: StepsOrDuration = 1000
    keep: Size = 3
    keep_every: Size | None = None  # steps between milestones
    best: str | None = None  # the figure by which the best is kept
    best_is: Literal["auto", "lowest", "highest"] = "auto"

    def is_due(self, step: int) -> bool:
        """Never if `every` is a time."""
        return isinstance(self.every, int) and step % self.every == 0

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def idle_keys(self) -> dict[str, Idle]:
        return {} if self.best else {"best_is": Idle("without checkpoint.best")}


class LogConfig(Settings):
    every: Size = 10
    wandb: str | None = None

    @pydantic.field_validator("wandb", mode="before")
    @classmethod
    def _check_project(cls, value: Any) -> Any:
        is_project = isinstance(value, str) and re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", value.strip())
        if value is not None and not is_project:
            raise ValueError(f"should be PROJECT or TEAM/PROJECT, without any of \\ # ? % :, not {value!r:.60}")
        return value and value.strip()


class ProfileConfig(Settings):
    start: Size | None = None
    steps: Size = 3

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.start is None and self.steps != type(self).model_fields["steps"].default:
            raise ValueError("steps has no effect without a first step. Set profile.start, such as 10.")
        return self


class Origin(NamedTuple):
    """Lets overrides of a loaded recipe act as they would have on its file."""

    written: dict[str, Any]  # by the files and the overrides, before anything was derived
    loaded: dict[str, Any]  # the dump of what that came to, which shows what has been replaced since
    borrowed_run_dir: str | None = None  # one that came with the recipe that it extends, or is a copy of


class Recipe(Settings):
    imports: tuple[str, ...] = ()  # the user's modules or .py files, which register what the other keys name
    model: ModelConfig
    fit_vocabulary: bool = False  # model.vocab_size becomes the tokenizer's
    init_from: str | None = None
    fork_from: str | None = None  # a run's checkpoint, from whose step and whole state this run goes on
    lora: LoraConfig | None = None
    freeze: Names = ()
    frozen_precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: the type that the step computes in
    data: DataConfig = pydantic.Field(default_factory=DataConfig)
    objective: pydantic.SerializeAsAny[Objective]
    optimizer: pydantic.SerializeAsAny[Optimizer] = pydantic.Field(default_factory=lambda: Optimizer.parse({}))
    z_loss: NonNegative = 0.0
    steps: Size = 1000
    batch_size: Size = 128
    length: Size = 512
    seed: Annotated[Count, pydantic.Field(lt=2**32)] = 0
    mesh: MeshConfig = pydantic.Field(default_factory=MeshConfig)
    # These two are `auto` unless they are given. Programs read them, so even then they hold a value: the plainest.
    microbatches: Size = 1
    remat: Remat = "none"
    precision: Literal["auto", "float32", "bfloat16", "float8"] = "auto"
    attention: Kernel = "auto"
    scan_layers: bool | None = None  # None: where unrolling gains nothing, or would compile for too long
    run_dir: Annotated[str, pydantic.Field(min_length=1)] = "runs/run"
    time_limit: Duration | None = None
    checkpoint: CheckpointConfig = pydantic.Field(default_factory=CheckpointConfig)
    eval: EvalConfig = pydantic.Field(default_factory=EvalConfig)
    log: LogConfig = pydantic.Field(default_factory=LogConfig)
    profile: ProfileConfig = pydantic.Field(default_factory=ProfileConfig)

    _origin: Origin = pydantic.PrivateAttr(default_factory=lambda: Origin({}, {}))

    @pydantic.field_validator("imports", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> tuple[str, ...]:
        return module_list(value)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _leave_auto_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = dict(values)
        choices = ("auto", *get_args(Remat))
        if isinstance(given.get("remat"), str) and spelling(given["remat"]) not in choices:
            raise unknown("remat", spelling(given["remat"]), choices)
        for key in AUTO_KEYS:
            if spelling(given.get(key)) == "auto":
                del given[key]
        return given

    @pydantic.field_serializer(*AUTO_KEYS)
    def _write_auto(self, value: Any, field: pydantic.FieldSerializationInfo) -> Any:
        """So that a stored run chooses again, for the devices that it resumes on."""
        return "auto" if field.field_name in self.left_to_auto else value

    @pydantic.model_serializer(mode="wrap")
    def _leave_out_unused_keys(self, serialize: pydantic.SerializerFunctionWrapHandler) -> Any:
        """A run that trains every weight stores no word of freezing."""
        values = serialize(self)
        return values if self.freezes else {key: value for key, value in values.items() if key not in FREEZING_KEYS}

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        for key, limit in LIMITS.items():
            if (size := operator.attrgetter(key)(self) or 0) > limit:
                raise ValueError(f"{key} = {size:,} is past the limit of {limit:,}. Lower it.")
        storage.path(self.run_dir)  # It refuses an address that it cannot take.
        if self.init_from and self.fork_from and not self.freezes:  # There it says where the base has moved to.
            raise ValueError("init_from takes a model's weights, and fork_from a run's whole state. Remove one.")
        if self.batch_size % self.microbatches:
            divisors = (n for n in range(1, min(self.batch_size, 2**16) + 1) if self.batch_size % n == 0)
            nearest = min(divisors, key=lambda n: abs(n - self.microbatches))
            raise ValueError(
                f"microbatches = {self.microbatches} does not divide batch_size = {self.batch_size}. "
                f"The nearest that does is {nearest}."
            )
        if self.model.positions == "learned" and self.length > self.model.max_length:
            raise ValueError(f"length = {self.length}, but the model has learned {self.model.max_length} positions.")
        _ = self.batch_shapes  # An objective that does not suit the model or the length is refused here.
        self.mixture.refuse_idle_keys(self.row_spec)
        if self.freezes:
            _ = self.partition  # It refuses a name that matches nothing.
        return self

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _settle_prefix_lm(cls, values: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        """It becomes a key of the model, which is what is stored with the weights."""
        recipe = validate(values)
        is_open = recipe.model.prefix_lm is None and not recipe.model.encoder_decoder
        if is_open and recipe.mixture.marks_prefix == "by_default":
            return validate(dict(values) | {"model": recipe.model.replace(prefix_lm=True)})
        return recipe

    def idle_keys(self) -> dict[str, Idle]:
        idle = self.mixture.idle_recipe_keys(self.row_spec)
        if self.fit_vocabulary:
            idle["model.vocab_size"] = Idle("while fit_vocabulary is true", released=True)
        if not self.freezes:
            idle["frozen_precision"] = Idle("without lora or freeze")
        return idle

    def replace(self, **changes: Any) -> Self:
        replaced = super().replace(**changes)
        replaced._origin = self._origin
        return replaced

    def __eq__(self, other: object) -> bool:
        """By the dumps, in which `auto` differs from its stand-in."""
        return isinstance(other, Recipe) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash((self.model, self.left_to_auto))

    def saves_at(self, step: int) -> bool:
        """A checkpoint waits for its step's scores, which can take long. So the step before such a one is saved too."""
        next_is_scored = bool(self.eval.tasks) and self.evaluates_at(step + 1)
        return self._is_due_to_be_saved(step) or (next_is_scored and self._is_due_to_be_saved(step + 1))

    def _is_due_to_be_saved(self, step: int) -> bool:
        return step == self.steps or self.checkpoint.is_due(step) or self.checkpoint.is_milestone(step)

    def evaluates_at(self, step: int) -> bool:
        return step == self.steps or step % self.eval.every == 0

    def logs_at(self, step: int) -> bool:
        return step == 1 or step % self.log.every == 0 or self.evaluates_at(step)

    @property
    def left_to_auto(self) -> tuple[str, ...]:
        return tuple(key for key in AUTO_KEYS if key not in self.model_fields_set)

    @property
    def given_step_settings(self) -> dict[str, Any]:
        """Those of `remat` and `microbatches` that are given."""
        return {key: getattr(self, key) for key in AUTO_KEYS if key in self.model_fields_set}

    @property
    def freezes(self) -> bool:
        """Whether some weights are taken from a base model, and left as they are."""
        return bool(self.lora or self.freeze)

    @property
    def partition(self) -> Partition:
        """Which weights are trained, and which are frozen."""
        return partition_of(self.model, self.lora, self.freeze)

    @property
    def run(self) -> AnyPath:
        return storage.path(self.run_dir)

    @property
    def borrows_its_run(self) -> bool:
        """Whether its run directory is another recipe's, which the user may not have meant to train over."""
        return self.run_dir == self._origin.borrowed_run_dir

    @property
    def mixture(self) -> Mixture:
        """The objectives of all the sources."""
        return Mixture(self.data, self.objective)

    @property
    def row_spec(self) -> RowSpec:
        return RowSpec(self.length, self.model.encoder_decoder, bool(self.model.prefix_lm))

    @property
    def batch_shapes(self) -> BatchShapes:
        return self.mixture.batch_shapes(self.row_spec, self.batch_size)

    @property
    def lengths(self) -> tuple[int, int]:
        """Of a row in the decoder, and in the encoder if there is one."""
        lengths = {name: shape[1] for name, (shape, _) in self.batch_shapes.items()}
        return lengths["tokens"], lengths.get("inputs", 0)

    @property
    def sharded_dimensions(self) -> Dimensions:
        rows = "batch_size" if self.microbatches == 1 else "batch_size / microbatches"
        batch = {rows: (self.batch_size // self.microbatches, "batch"), "length": (self.length, "length")}
        return {**sharded_dimensions(self.model), **batch}
