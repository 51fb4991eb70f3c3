"""adapter_config.json."""

import math
import re
from typing import Any, Self

import pydantic

from llm_jax.errors import UserError
from llm_jax.settings.schema import NonNegative, Settings, Size

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each tensor's name

# These say how it was trained, or which tensors there are, and the tensors say that themselves.
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "fan_in_fan_out", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size"),
)
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to initialise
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

    @pydantic.field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, Any]) -> dict[str, Any]:
        for pattern in patterns:
            try:
                _matches(pattern, "")
            except re.error as error:
                raise ValueError(f"{pattern!r:.60} is no regular expression ({error})") from None
        return patterns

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
        return cls.parse({key: values[key] for key in cls.model_fields if values.get(key) is not None}, source)

    def rank(self, module: str) -> int:
        return _for_module(module, self.rank_pattern, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _for_module(module, self.alpha_pattern, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _matches(pattern: str, module: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None


def _for_module(module: str, patterns: dict[str, Any], default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if _matches(pattern, module)), default)
