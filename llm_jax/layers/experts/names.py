"""Where a sparse layer's arrays lie in the parameter tree and in the cache. A dense model imports only this."""

ROUTER, EXPERTS = "router", "experts"  # the two modules
CACHED_CHOICES = "choices"  # [B, 1, S, C], like one head of keys, so that whatever moves those moves these

EXPERT_AXES: dict[str, tuple[str, ...]] = {
    "gate/kernel": ("experts", "embed", "mlp"),
    "gate/bias": ("experts", "mlp"),
    "up/kernel": ("experts", "embed", "mlp"),
    "up/bias": ("experts", "mlp"),
    "down/kernel": ("experts", "mlp", "embed"),
    "down/bias": ("experts", "features"),
}


def has_experts(path: tuple[str, ...]) -> bool:
    """Whether the parameter at `path` has an axis of experts, which follows that of the layers."""
    return len(path) > 2 and path[-3] == EXPERTS and "/".join(path[-2:]) in EXPERT_AXES
