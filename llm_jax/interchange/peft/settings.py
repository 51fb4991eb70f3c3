"""adapter_config.json."""

import math
import re
from typing import Any, Self

import pydantic

from llm_jax.errors import UserError
from llm_jax.settings.schema import NonNegative, Settings, Size

PREFIX = "base_model.model."  # of each tensor's name

# These say how it was trained, or which tensors there are, and the tensors say that themselves.
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
    *("modules_to_save", "bias", "lora_dropout", "fan_in_fan_out", "init_lora_weights", "eva_config"),
    *("megatron_core", "qalora_group_size"),
)
_CHOOSE_MODULES = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to initialise
_NEVER_NULL = ("r", "lora_alpha")
MERGE_IN_PEFT = "Merge it in peft, with `merge_and_unload().save_pretrained(FOLDER)`, and load that folder."


class AdapterSettings(Settings):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Size = 8
    lora_alpha: NonNegative = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] = pydantic.Field(default_factory=dict)
    alpha_pattern: dict[str, NonNegative] = pydantic.Field(default_factory=dict)
    ensure_weight_tying: bool = False
    target_modules: str | list[str] | None = None  # a regular expression, or the ends of names. None: peft's choice
    exclude_modules: str | list[str] = pydantic.Field(default_factory=list)
    layers_to_transform: int | list[int] = pydantic.Field(default_factory=list)  # Empty stands for all.
    layers_pattern: str | list[str] = pydantic.Field(default_factory=list)  # what comes before a layer's number

    @pydantic.field_validator("rank_pattern", "alpha_pattern", "layers_pattern")
    @classmethod
    def _check_parts_of_patterns(cls, patterns: Any) -> Any:
        for pattern in _listed(patterns):
            _require_compiles(f"({pattern})")
        return patterns

    @pydantic.field_validator("target_modules", "exclude_modules")
    @classmethod
    def _check_pattern(cls, modules: Any) -> Any:
        if isinstance(modules, str):
            _require_compiles(modules)
        return modules

    @classmethod
    def read(cls, values: dict[str, Any], source: str) -> Self:
        """A key that is switched on and that we do not know may change the model, so it is refused."""
        kind = values.get("peft_type")
        if str(kind).upper() != "LORA":
            raise UserError(f"{source} has peft_type = {kind!r:.40}, and only LORA is implemented. {MERGE_IN_PEFT}")
        start = values.get("init_lora_weights", True)
        if (start.lower() if isinstance(start, str) else start) not in _LEAVE_THE_BASE_ALONE:
            raise UserError(
                f"{source} has init_lora_weights = {start!r:.40}, which is not implemented: such an adapter may belong "
                f"to a base that peft changes as it loads. {MERGE_IN_PEFT}"
            )
        strange = [key for key, value in values.items() if value and key not in (*cls.model_fields, *_WITHOUT_EFFECT)]
        if strange:
            raise UserError(f"{source} sets {', '.join(strange):.200}, which is not implemented. {MERGE_IN_PEFT}")
        given = {key: value for key, value in values.items() if value is not None or key in _NEVER_NULL}
        return cls.parse({key: given[key] for key in cls.model_fields if key in given}, source)

    @property
    def scaling(self) -> dict[str, Any]:
        """What decides the model, beside the tensors and the base. Runs store a digest of it."""
        return self.model_dump(exclude={"base_model_name_or_path", "revision", *_CHOOSE_MODULES})

    def targets(self, module: str) -> bool:
        """Whether peft gives it an adapter."""
        wanted = self.target_modules
        if _is_among(module, self.exclude_modules):
            return False
        if wanted is None or str(wanted).lower() == "all-linear":
            return True
        if isinstance(wanted, str) or module in wanted:
            return _is_among(module, wanted)
        return _is_among(module, wanted) and self._is_in_a_chosen_layer(module)

    def _is_in_a_chosen_layer(self, module: str) -> bool:
        if self.layers_to_transform == []:
            return True
        for before in _listed(self.layers_pattern or r"[^.]*"):
            if found := re.search(rf"(^|\.)({before})\.(?P<layer>\d+)\.", module):
                return int(found["layer"]) in _listed(self.layers_to_transform)
        return False

    def rank(self, module: str) -> int:
        return _for_module(module, self.rank_pattern, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _for_module(module, self.alpha_pattern, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | int) else list(value)


def _require_compiles(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r:.60} is no regular expression ({error})") from None


def _is_among(module: str, modules: str | list[str]) -> bool:
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in modules)


def _matches(pattern: str, module: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None


def _for_module(module: str, patterns: dict[str, Any], default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if _matches(pattern, module)), default)
