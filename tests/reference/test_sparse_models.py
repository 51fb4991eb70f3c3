"""Mixtral and Switch Transformers equal transformers', in and out."""

import functools

import jax
import numpy as np
import pytest

import llm_jax
from tests.experts.meshes import mesh_with
from tests.reference.test_transformers import from_pretrained, logit_error
from tests.tiny_models import byte_tokenizer, tiny_config, tiny_model

pytestmark = pytest.mark.reference
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MIXTRAL = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SWITCH = {"d_model": 32, "d_kv": 8, "num_heads": 2, "d_ff": 24, "dropout_rate": 0.0, "decoder_start_token_id": 0}
# Layer 1 of the encoder's four is sparse, and the decoder's only one. Rows of 24 tokens overflow a capacity of 5.
SPARSE_LAYERS = {
    "num_layers": 4,
    "num_sparse_encoder_layers": 1,
    "num_decoder_layers": 1,
    "num_sparse_decoder_layers": 1,
}
FIELDS = {
    "mixtral": MIXTRAL | {"num_key_value_heads": 2, "num_local_experts": 4},
    "switch_transformers": SWITCH | SPARSE_LAYERS | {"num_experts": 4, "expert_capacity": 5},
}
IDS = np.random.default_rng(0).integers(3, 250, (3, 2, 24))


def random_model(kind):
    torch.manual_seed(0)
    tokenizer = byte_tokenizer(kind != "mixtral")
    config = transformers.AutoConfig.for_model(kind, vocab_size=tokenizer.vocab_size, **FIELDS[kind])
    loader = transformers.AutoModelForCausalLM if kind == "mixtral" else transformers.AutoModelForSeq2SeqLM
    theirs = loader.from_config(config).eval()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return theirs


def imported(theirs, folder, mesh=None, **options):
    theirs.save_pretrained(folder, **options)
    byte_tokenizer(theirs.config.is_encoder_decoder).save(folder)
    return llm_jax.load(folder, mesh or mesh_with())


@pytest.mark.parametrize("kind", FIELDS)
def test_logits_and_gradients_and_the_way_back(kind, tmp_path):
    theirs = random_model(kind)
    ours = imported(theirs, tmp_path / "theirs")
    llm_jax.export(ours, tmp_path / "export")
    exported = from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert exported.config.router_aux_loss_coef == pytest.approx(theirs.config.router_aux_loss_coef)

    inputs, tokens, targets = IDS
    batch = {"tokens": tokens, "targets": targets, "weights": np.ones(targets.shape, np.float32)}
    arguments = {"input_ids": torch.tensor(tokens)}
    if ours.config.encoder_decoder:
        batch["inputs"] = inputs
        arguments = {"input_ids": torch.tensor(inputs), "decoder_input_ids": torch.tensor(tokens)}
    logits = theirs(**arguments, use_cache=False).logits
    torch.testing.assert_close(exported(**arguments, use_cache=False).logits, logits)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).flatten()).backward()
    with torch.no_grad():  # Stored as weights, their gradients come in under our names.
        for parameter in theirs.parameters():
            parameter.copy_(parameter.grad)
    expected = imported(theirs, tmp_path / "gradients").params

    module = llm_jax.build(ours.config.replace(balance_loss=0, router_z_loss=0), llm_jax.Execution(tuned=True))

    @jax.jit
    def logits_and_gradients(params):
        model = module.bind({"params": params})
        hidden = model(inputs, tokens) if ours.config.encoder_decoder else model(tokens)
        return model.logits(hidden), jax.grad(llm_jax.loss, 1)(module, params, batch)

    found_logits, found = logits_and_gradients(ours.params)
    errors = jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), *jax.device_get((found, expected))))
    print(f"{kind}: logits {np.abs(found_logits - logits.detach().numpy()).max():.1e}, gradients {max(errors):.1e}")
    np.testing.assert_allclose(found_logits, logits.detach(), atol=1e-4, rtol=0)
    assert max(errors) < 1e-4
    assert all(np.abs(gradient).max() > 1e-3 for gradient in jax.device_get(jax.tree.leaves(expected)))


def test_mixtral_with_all_experts_in_one_tensor_loads_onto_their_devices(tmp_path):
    theirs = random_model("mixtral")
    published = imported(theirs, tmp_path / "published")
    fused = imported(theirs, tmp_path / "fused", mesh_with(expert=2, tensor=2), save_original_format=False)
    assert b"gate_up_proj" in (tmp_path / "fused/model.safetensors").read_bytes()
    jax.tree.map(np.testing.assert_array_equal, fused.params, published.params)


def test_the_balancing_loss_of_one_row_and_layer_is_mixtrals(tmp_path, monkeypatch):
    monkeypatch.setitem(FIELDS, "mixtral", FIELDS["mixtral"] | {"num_hidden_layers": 1, "router_aux_loss_coef": 0.02})
    theirs, tokens = random_model("mixtral"), IDS[0, :1]
    ours = imported(theirs, tmp_path)
    _, sown = jax.jit(functools.partial(ours.module.apply, mutable="losses"))({"params": ours.params}, tokens)
    expected = 0.02 * theirs(torch.tensor(tokens), output_router_logits=True).aux_loss.item()
    np.testing.assert_allclose(np.sum(jax.tree.leaves(sown)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"rope_pairing": "adjacent"}),
        ("t5", {"ffn": "relu", "experts_per_token": 1, "experts_every": 2, "eval_capacity_factor": 0.1}),
    ],
)
def test_our_own_sparse_models_export(family, fields, tmp_path):
    ours = tiny_model(tiny_config(family, num_experts=4, capacity_factor=1.25, **fields))
    llm_jax.export(ours, tmp_path / "export")
    assert logit_error(ours, from_pretrained(tmp_path / "export"), *IDS[0].tolist()) < 1e-4
    assert llm_jax.load(tmp_path / "export", mesh_with()).config.model_dump() == ours.config.model_dump()
