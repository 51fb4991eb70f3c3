"""One class of transformers, described for both import and export."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from llm_jax.layers.stack.pattern import LAYERS
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts import activations

# Their modules by ours. Where they fuse matrices, ours are listed in order. `{expert}` stands for each expert's index,
# and the name of a group of our layers, such as `{layers}`, for each index in that group.
Names = dict[str, str | list[str]]


class Key(NamedTuple):
    name: str
    default: Any  # transformers' own


class Piece(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Counterpart(ABC):
    model_type: str
    architecture: str
    block: str  # the decoder's, by its name in `model.block`
    same_blocks: tuple[str, ...] = ()  # other names for it
    encoder_block: str | None = None
    gated: bool  # its feed-forward layer
    sparse = False  # It has experts.

    # config.json
    switches: Mapping[str, Any]  # our fields that the class fixes
    keys: Mapping[str, Key]  # our fields that it has a key for
    nullable: tuple[str, ...] = ()  # keys for which null is a value, and not the default
    fixed_keys: Mapping[str, Any] = {}  # keys of which we implement one value
    duplicate_keys: Mapping[str, str] = {}  # keys that repeat a field of ours in an export

    # The tensors
    prefix = ""  # which a checkpoint that was saved without its head lacks
    transposed = True  # It stores a matrix as [out, in].
    table_copies: tuple[str, ...] = ()  # other names under which a checkpoint may hold the embedding
    ties_copies_with_head = False  # With an output table of its own, it needs the embedding under each of those names.
    unused = ""  # a pattern for what older checkpoints hold, but no model reads

    @abstractmethod
    def names(self, config: ModelConfig) -> Names:
        """A parameter that is left out here is an error in import and in export."""

    def suits(self, config: ModelConfig) -> bool:
        """Chooses among the classes that have the same block."""
        return bool(config.num_experts) or not self.sparse

    def pieces(self, name: str, shape: tuple[int, ...]) -> list[Piece]:
        """The tensors of `names` that lie one after another in a stored one, where a class is saved in two forms."""
        return [Piece(name, shape)]

    def router_loss_scale(self, config: ModelConfig) -> float:
        """Their weight for a router's loss over ours, at the same strength. Ours is summed over the layers."""
        return 1.0

    def required_fields(self, config: ModelConfig) -> dict[str, Any]:
        """The fields that an export depends on. Other weights make up for a difference in the rest."""
        required = {"norm": self.switches["norm"], "positions": self.switches["positions"]}
        if not self.sparse:
            required["num_experts"] = None
        if "window" not in self.keys:
            required["window"] = None
        if "num_kv_heads" not in self.keys:
            required["num_kv_heads"] = config.num_heads
        if "head_dim" not in self.keys and config.head_dim * config.num_heads != config.d_model:
            required["head_dim"] = "d_model / num_heads"
        if "ffn" in self.keys and config.gated != self.gated:
            required["ffn"] = " or ".join(activations.GATED if self.gated else activations.PLAIN)
        return required

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        """Our fields. It takes each key that it understands out of `unread`, and what remains there is refused."""
        fields = {field: unread.pop(key.name, key.default) for field, key in self.keys.items()}
        if "ffn" in fields:
            fields["ffn"] = activations.read_activation(self.keys["ffn"].name, str(fields["ffn"]), self.gated)
        return {**self.switches, **fields}

    def check(self, unread: dict[str, Any], config: ModelConfig) -> None:  # noqa: B027
        """As `read`, for keys that have to agree with the validated fields."""

    def write(self, config: ModelConfig) -> dict[str, Any]:
        fields = scale_router_losses(config, self.router_loss_scale(config)).model_dump()
        fields |= {"ffn": activations.write_activation(config.ffn)}
        values = {"architectures": [self.architecture], "model_type": self.model_type, **self.fixed_keys}
        values |= {key.name: fields[field] for field, key in self.keys.items()}
        return values | {key: fields[field] for key, field in self.duplicate_keys.items()}

    def tokenizer_settings(self, tokenizer_json: Mapping[str, Any]) -> dict[str, Any]:
        """What an export's tokenizer_config.json also needs, for AutoTokenizer to take that file as it stands."""
        return {}

    def other_dropout_rates(self, values: Mapping[str, Any], config: ModelConfig, exported: bool) -> list[str]:
        """The keys that ask for dropout at another rate, or in fewer places, than our one rate for the whole model."""
        keys = [key for key, field in self.duplicate_keys.items() if field == "dropout"]
        return [key for key in keys if values.get(key, config.dropout) != config.dropout]


def scale_router_losses(config: ModelConfig, factor: float) -> ModelConfig:
    scaled = {key: getattr(config, key) * factor for key in ("balance_loss", "router_z_loss")}
    return config.model_copy(update=scaled) if config.num_experts else config


def in_layers(theirs: str, stack: str, block: Names, group: str = LAYERS) -> Names:
    """The names within one block, for all the layers of a stack, or of one group in it."""
    names: Names = {}
    for name, ours in block.items():
        paths = [ours] if isinstance(ours, str) else ours
        names[f"{theirs}.{{{group}}}.{name}"] = [f"{stack}/{group}/{path}" for path in paths]
    return names
