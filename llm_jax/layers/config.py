"""What a stack of layers computes (`LayerConfig`), how it starts (`Initializers`), and how it is run (`Execution`)."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
import pydantic
from jax.nn.initializers import Initializer

from llm_jax.arguments import wrong
from llm_jax.errors import unknown
from llm_jax.layers.expert_config import ExpertConfig
from llm_jax.ops.attention import Kernel
from llm_jax.ops.positions import Pairing, RopeScaling
from llm_jax.ops.recompute import Remat
from llm_jax.settings.schema import Fraction, Idle, Positive, Size

GATED = ("glu", "bilinear", "reglu", "geglu", "swiglu")


def _default_d_ff(fields: dict[str, Any]) -> int:
    """4 d_model; two thirds of it for a gated layer's three matrices (Shazeer 2020), rounded as LLaMA does."""
    if fields["ffn"] not in GATED:
        return int(4 * fields["d_model"] * fields["d_ff_multiplier"])
    width = int(8 * fields["d_model"] // 3 * fields["d_ff_multiplier"])
    return math.ceil(width / fields["d_ff_multiple"]) * fields["d_ff_multiple"]


class LayerConfig(ExpertConfig):
    d_model: Size = 512
    num_heads: Size = 8
    num_kv_heads: Size = pydantic.Field(default_factory=lambda fields: fields["num_heads"])
    head_dim: Size = pydantic.Field(default_factory=lambda fields: fields["d_model"] // fields["num_heads"])
    ffn: Literal["relu", "gelu", "gelu_tanh", "swish", "glu", "bilinear", "reglu", "geglu", "swiglu"] = "swiglu"
    d_ff_multiplier: Positive = 1.0
    d_ff_multiple: Size = 256
    d_ff: Size = pydantic.Field(default_factory=_default_d_ff)
    norm: Literal["layernorm", "rmsnorm"] = "rmsnorm"
    norm_eps: Positive = 1e-5
    bias: bool = False
    qkv_bias: bool = pydantic.Field(default_factory=lambda fields: fields["bias"])
    scale_attention: bool = True
    positions: Literal["learned", "sinusoidal", "rope", "relative", "none"] = "rope"
    rope_theta: Positive = 10_000.0
    rope_pairing: Pairing = "halves"
    rope_scaling: RopeScaling | None = None
    relative_buckets: Size = 32
    relative_max_distance: Size = 128
    dropout: Fraction = 0.0
    shared_dropout: bool = False  # one mask for all positions of a row
    prefix_lm: bool | None = None  # A decoder sees its prompt both ways. None: no, unless a recipe's objective asks.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _derive_nulls(cls, values: Any) -> Any:
        """`d_ff: null` asks for the derived value, even where a preset gives one."""
        if not isinstance(values, dict):
            return values
        derived = [name for name, field in cls.model_fields.items() if field.default_factory]
        return {name: value for name, value in values.items() if value is not None or name not in derived}

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> "LayerConfig":
        if self.num_heads % self.num_kv_heads:
            valid = ", ".join(str(n) for n in range(1, min(self.num_heads, 1024) + 1) if self.num_heads % n == 0)
            raise ValueError(f"num_kv_heads = {self.num_kv_heads} should divide num_heads. Choose from: {valid}.")
        if "head_dim" not in self.model_fields_set and self.d_model % self.num_heads:
            raise ValueError(f"num_heads = {self.num_heads} does not divide d_model = {self.d_model}. Set head_dim.")
        paired = {"rope": "head_dim", "sinusoidal": "d_model"}.get(self.positions)
        if paired and getattr(self, paired) % 2:
            raise ValueError(f"positions = {self.positions} needs an even {paired}, not {getattr(self, paired)}.")
        if self.rope_scaling and self.positions != "rope":
            raise ValueError(f"rope_scaling needs positions = rope, not {self.positions}.")
        if self.relative_buckets < 4 or self.relative_max_distance <= self.relative_buckets // 2:
            raise ValueError("relative_buckets should be at least 4, and below twice relative_max_distance.")
        return self

    def idle_keys(self) -> dict[str, Idle]:
        reasons: dict[str, str] = {}
        if self.positions != "rope":
            reasons |= dict.fromkeys(("rope_theta", "rope_pairing"), f"with positions={self.positions}")
        if self.positions != "relative":
            reasons |= dict.fromkeys(("relative_buckets", "relative_max_distance"), f"with positions={self.positions}")
        if not self.gated:
            reasons["d_ff_multiple"] = f"on ffn={self.ffn}, which has no gate"
        if "d_ff" in self.model_fields_set:
            reasons |= dict.fromkeys(("d_ff_multiplier", "d_ff_multiple"), "unless d_ff is null")
        if not self.dropout:
            reasons["shared_dropout"] = "without dropout"
        return super().idle_keys() | {key: Idle(reason, released=True) for key, reason in reasons.items()}

    @property
    def gated(self) -> bool:
        return self.ffn in GATED

    @property
    def dropout_axis(self) -> int | None:
        return 1 if self.shared_dropout else None


class Initializers(NamedTuple):
    embedding: Initializer
    query: Initializer
    key_value: Initializer
    attention_output: Initializer
    ffn_input: Initializer
    ffn_output: Initializer
    output: Initializer

    @classmethod
    def all(cls, initializer: Initializer) -> "Initializers":
        return cls(*[initializer] * len(cls._fields))


@dataclasses.dataclass(frozen=True)
class Execution:
    """Choices of speed and memory. None changes the parameter tree, and only the types change the result."""

    dtype: Any = jnp.float32
    remat: Remat = "none"
    scan: bool = True
    attention: Kernel = "auto"
    float8: bool = False  # for the operands of the layers' matrices
    tuned: bool = False  # hand-written gradients and fused kernels, which only reverse mode can differentiate
    # A training run's choice for each kind of attention (encoder, decoder, cross), in place of `attention`.
    kernels: tuple[tuple[str, Kernel], ...] = ()
    padded_rows: bool = False  # a promise that a row's segments are 1 and then 0

    def kernel(self, kind: str) -> Kernel:
        return dict(self.kernels).get(kind, self.attention)

    def __post_init__(self) -> None:
        try:
            is_floating = jnp.issubdtype(jnp.dtype(self.dtype), jnp.floating)
        except TypeError:
            is_floating = False
        if not is_floating:
            raise wrong("dtype", self.dtype, "a floating-point type, such as jnp.bfloat16")
        for name in ("scan", "float8", "tuned"):
            if getattr(self, name) not in (True, False, None):
                raise wrong(name, getattr(self, name), "True or False")
        for name, choices in (("remat", get_args(Remat)), ("attention", get_args(Kernel))):
            if getattr(self, name) not in choices:
                raise unknown(name, str(getattr(self, name)), choices)
