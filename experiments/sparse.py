"""A T5 with experts against the dense one of the same FLOPs (Fedus et al. 2021), and the experts' load."""

import numpy as np

import llm_jax
from experiments import common

SIZES = {
    "tiny": "t5/tiny model.d_model=64 model.num_heads=2 model.d_ff=256 data.tokenizer=bpe:1024 length=32 steps=900 "
    "optimizer.cooldown_steps=90 eval.every=150 eval.batches=40 log.every=10 checkpoint.every=900",
    "base": "t5/baseline",
}
EXPERTS = 8
_SPARSE = (f"model.num_experts={EXPERTS}", "model.experts_per_token=1", "model.experts_every=2")
VARIANTS = {"dense": (), "sparse": _SPARSE, "unbalanced": (*_SPARSE, "model.balance_loss=0")}
LAYERS = ("encoder/1", "decoder/1")  # the first sparse one of each stack


def final_loads(run: common.Run, layer: str) -> np.ndarray:
    """Each expert's share of the tokens over the last tenth of the logged steps, the busiest first."""
    shares = np.array([list(run.curve(f"expert_load/{layer}/{expert}").values()) for expert in range(EXPERTS)])
    last_steps = max(shares.shape[1] // 10, 1)
    return np.sort(shares[:, -last_steps:].mean(1))[::-1]


def main(arguments: list[str]) -> None:
    from llm_jax.models.costs import training_flops

    options = common.parser("sparse", __doc__, SIZES).parse_args(arguments)
    sweep = common.Sweep(options, SIZES)
    runs = {name: [sweep.run(name, seed, *keys) for seed in options.seeds] for name, keys in VARIANTS.items()}
    losses = {name: np.array([run.final_loss() for run in by_seed]) for name, by_seed in runs.items()}

    figure, (loss_axes, *load_axes) = common.panels(1 + len(LAYERS))
    loss_table = [["model", "parameters", "MFLOP a row", "held-out loss", "against dense"]]
    load_table = [["model", "layer", "busiest expert, %", "idlest expert, %"]]
    for index, (name, by_seed) in enumerate(runs.items()):
        first = by_seed[0]
        stored = llm_jax.load_recipe(first.folder / "config.yaml")  # with its tokenizer's vocabulary
        flops = training_flops(stored.model, *stored.lengths)
        gap = common.spread(losses[name] - losses["dense"], "+.3f") if index else ""  # A seed's runs read the same.
        parameters = first.inspect().parameters
        loss_table.append([name, f"{parameters:,}", f"{flops / 1e6:.1f}", common.spread(losses[name]), gap])
        curves = [run.curve("eval_loss") for run in by_seed]
        common.band(loss_axes, list(curves[0]), [list(curve.values()) for curve in curves], name, color=f"C{index}")
        if not stored.model.num_experts:
            continue
        for layer, axes in zip(LAYERS, load_axes, strict=True):
            loads = 100 * np.array([final_loads(run, layer) for run in by_seed])
            load_table.append([name, layer, common.spread(loads[:, 0], ".1f"), common.spread(loads[:, -1], ".1f")])
            common.band(axes, range(1, EXPERTS + 1), loads, name, color=f"C{index}", marker="o")

    loss_axes.set(xlabel="step", ylabel="held-out loss")
    loss_axes.legend()
    for layer, axes in zip(LAYERS, load_axes, strict=True):
        axes.axhline(100 / EXPERTS, color="lightgrey", zorder=0)
        axes.set(xlabel="experts, the busiest first", ylabel=f"% of the tokens in {layer}", ylim=(0, None))
    common.report(options.out, figure, loss_table, load_table)


if __name__ == "__main__":
    common.launch(main)
