"""LoRA equals peft's: in training, in what we export, and in what we load."""

import json

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy

import llm_jax
from llm_jax.interchange.peft import CONFIG, WEIGHTS
from llm_jax.interchange.peft.settings import AdapterSettings
from llm_jax.interchange.peft.writing import AdapterFiles
from tests.faults.conftest import compiled_once
from tests.faults.runs import CORPUS, losses
from tests.freezing.tuning import assert_same, weights
from tests.reference.test_transformers import from_pretrained, their_log_probs
from tests.tiny_models import byte_tokenizer, mesh_of, tiny_config, write_folder

pytestmark = pytest.mark.reference
torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

CONTEXT, TARGET = [40, 41, 52, 63, 74, 85], [96, 57, 48, 39]
GPT2 = {"window": None, "qkv_bias": True}


@pytest.fixture(autouse=True)
def compilation_cache(tmp_path_factory):
    with compiled_once(tmp_path_factory):
        yield


def write_base(folder, family, **changes):
    config = tiny_config(family, vocab_size=byte_tokenizer(family == "t5").vocab_size, **changes)
    write_folder(config, folder / "base")
    (folder / "corpus.txt").write_text(CORPUS)
    return folder / "base"


def recipe_in(folder, *keys):
    file = folder / "recipe.yaml"
    file.write_text(
        f"init_from: {folder}/base\nrun_dir: {folder}/run\ndata: {{train: {folder}/corpus.txt}}\n"
        "lora: {rank: 4, alpha: 6}\nsteps: 10\nbatch_size: 8\nlength: 16\nmesh: {data: -1}\n"
        "optimizer: {name: adamw, learning_rate: 3e-3, schedule: constant, warmup_steps: 0}\n"
        "eval: {batches: 1}\nlog: {every: 1}\n"
    )
    return llm_jax.load_recipe(file, *keys)


def assert_same_scores(model, *theirs):
    ours = llm_jax.load(model, mesh_of()).score_ids([(CONTEXT, TARGET)])[0].log_probs
    for each in theirs:
        np.testing.assert_allclose(their_log_probs(each.eval(), CONTEXT, TARGET), ours, atol=1e-4, rtol=0)
    return ours


def assert_the_exports_give_our_scores(folder):
    llm_jax.export(folder / "run", folder / "merged")
    adapted = peft.PeftModel.from_pretrained(from_pretrained(folder / "base"), folder / "adapter")
    ours = assert_same_scores(folder / "run", from_pretrained(folder / "merged"), adapted)
    assert np.abs(ours - their_log_probs(from_pretrained(folder / "base"), CONTEXT, TARGET)).max() > 1e-2
    assert_same(weights(folder / "adapter"), weights(folder / "run"), atol=1e-6)


def in_peft(recipe, trained, folder):
    """peft's model with these trained weights, which are written to `folder`."""
    files = AdapterFiles(recipe.model, recipe.lora, recipe.partition, jax.device_get(trained))
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(files.settings(recipe.init_from, None)))
    safetensors.numpy.save_file(files.arrays, folder / WEIGHTS)
    return peft.PeftModel.from_pretrained(from_pretrained(recipe.init_from), folder, is_trainable=True).eval()


def ten_steps_of_both(folder, *keys):
    """Their losses and ours, and the largest difference between the adapters after them."""
    recipe = recipe_in(folder, *keys)
    llm_jax.train(recipe)
    llm_jax.export(folder / "run", folder / "adapter", adapter=True)
    our_end = peft.PeftModel.from_pretrained(from_pretrained(recipe.init_from), folder / "adapter")
    theirs = in_peft(recipe, jax.jit(recipe.partition.new_adapters)(jax.random.key(recipe.seed)), folder / "start")
    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    ours = recipe.optimizer
    optimizer = torch.optim.AdamW(trained, ours.learning_rate, (ours.beta1, ours.beta2), ours.eps, ours.weight_decay)
    data, their_losses = llm_jax.open_data(recipe), []
    for step in range(1, 11):
        batch = {name: torch.tensor(array).long() for name, array in data.batch(step).items()}
        if recipe.model.encoder_decoder:
            logits = theirs(input_ids=batch["inputs"], decoder_input_ids=batch["tokens"]).logits
        else:
            logits = theirs(batch["tokens"]).logits
        nats = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="none")
        loss = (nats * batch["weights"].flatten()).sum() / batch["weights"].sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        their_losses.append(loss.item())
    pairs = zip(theirs.parameters(), our_end.parameters(), strict=True)
    difference = max((one - other).abs().max().item() for one, other in pairs)
    return their_losses, [loss for _, loss in losses(folder / "run")], difference


def test_ten_steps_equal_pefts(tmp_path):
    write_base(tmp_path, "llama", num_layers=1)
    theirs, ours, difference = ten_steps_of_both(tmp_path)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert difference < 1e-4
    assert_the_exports_give_our_scores(tmp_path)


def test_gpt2s_fused_matrix_and_weights_that_are_trained_whole(tmp_path):
    write_base(tmp_path, "gpt3", **GPT2)
    keys = ("lora.targets=[query, 1/value, down]", "lora.also_train=[embedding, final_norm, biases]")
    recipe, lm = recipe_in(tmp_path, *keys), llm_jax.load(tmp_path / "base", mesh_of())
    random, partition = np.random.default_rng(0), recipe.partition
    shapes = nn.meta.unbox(partition.annotated_trained())
    trained = jax.tree.map(lambda leaf: random.normal(0, 0.2, leaf.shape).astype(np.float32), shapes)
    trained["embedding"]["table"][recipe.model.vocab_size :] = 0
    adapted = in_peft(recipe, trained, tmp_path / "adapter")
    llm_jax.export(lm.replace(params=partition.merge(trained, partition.split(lm.params)[1])), tmp_path / "merged")
    expected = their_log_probs(from_pretrained(tmp_path / "merged"), CONTEXT, TARGET)
    np.testing.assert_allclose(their_log_probs(adapted, CONTEXT, TARGET), expected, atol=1e-4, rtol=0)
    assert_same(weights(tmp_path / "adapter"), weights(tmp_path / "merged"), atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q", "proj"]},
        {"target_modules": r".*\.1\..*", "exclude_modules": ["q"]},
        {"target_modules": ["q", "q_proj"], "exclude_modules": "encoder.*"},
        {"target_modules": ["q", "q_proj", "lm_head"], "layers_to_transform": 0},
        {"target_modules": ["q", "q_proj"], "layers_to_transform": [1], "layers_pattern": ["h", "layer"]},
    ],
)
def test_a_config_targets_the_modules_that_it_does_in_peft(settings):
    ours, theirs = AdapterSettings.read({"peft_type": "LORA", **settings}, CONFIG), peft.LoraConfig(**settings)
    modules = ["lm_head", *(f"model.layers.{number}.self_attn.q_proj" for number in (0, 1))]
    modules += ["encoder.block.0.layer.1.SelfAttention.q", "decoder.block.1.layer.0.SelfAttention.q"]
    for module in modules:
        assert ours.targets(module) == bool(peft.tuners.tuners_utils.check_target_module_exists(theirs, module)), module


def assert_pefts_adapter_loads(folder, family, changes, settings):
    base = write_base(folder, family, **changes)
    torch.manual_seed(0)
    theirs = peft.get_peft_model(from_pretrained(base), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in theirs.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    theirs.save_pretrained(folder / "adapter")
    ours = weights(folder / "adapter")
    theirs.merge_and_unload().save_pretrained(base)
    assert_same(ours, weights(base), atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("t5", {}, {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]}),
        (
            "llama",
            {},
            {
                "target_modules": ["q_proj", "k_proj", "embed_tokens", "lm_head"],
                "rank_pattern": {r"layers\.1\.self_attn\.q_proj": 3},
                "alpha_pattern": {"k_proj": 20},
            },
        ),
    ],
)
def test_pefts_own_adapters_load(family, changes, settings, tmp_path):
    assert_pefts_adapter_loads(tmp_path, family, changes, settings)
