"""T5X's checkpoints: their forms, their tokenizers and their faults. tests/reference compares with transformers."""

import contextlib
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensorstore
from flax import serialization

import llm_jax
from llm_jax import UserError
from llm_jax.interchange.t5x import vocabulary
from llm_jax.interchange.t5x.index import read_index
from llm_jax.runs.stored_model import open_model
from llm_jax.storage import store_spec
from tests.sentencepiece_files import write_mt5_like
from tests.t5x_files import KVSTORES, random_target, write_file, write_sharded, write_with_orbax
from tests.tiny_models import byte_tokenizer, mesh_of

TARGET = random_target()
DOWN = "encoder/layers_1/mlp/wo/kernel"
DOWN_FOLDER = "target.encoder.layers_1.mlp.wo.kernel"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_sharded(tmp_path_factory.mktemp("model"), TARGET)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model" / original.name)


def read(model, mesh=None):
    return open_model(model).params(mesh or mesh_of())


def assert_holds(params, target):
    """Every value is there once, and those that are turned or stacked are in their places."""
    target = {name: array.astype(np.float32) for name, array in target.items()}
    ours = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
    theirs = np.concatenate([array.ravel() for array in target.values()])
    np.testing.assert_array_equal(np.sort(ours[ours != 0]), np.sort(theirs[theirs != 0]))
    output = target["decoder/logits_dense/kernel"].T
    np.testing.assert_array_equal(np.asarray(params["output"]["table"])[: len(output)], output)
    down = np.asarray(params["encoder"]["layers"]["feed_forward"]["down"]["kernel"])
    np.testing.assert_array_equal(down[1], target[DOWN])


def describe(folder, **changes):
    """Edits one array's description."""
    tree = serialization.msgpack_restore((folder / "checkpoint").read_bytes())
    tree["optimizer"]["target"]["encoder"]["layers_1"]["mlp"]["wo"]["kernel"] |= changes
    (folder / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))


def assert_refused(model, *words):
    with pytest.raises(UserError) as refusal:
        read(model)
    assert all(word in str(refusal.value) for word in words), refusal.value


@pytest.mark.parametrize(("gated", "tied", "ffn"), [(True, False, "geglu"), (False, True, "relu")])
def test_the_shape_is_read_from_the_arrays(gated, tied, ffn, tmp_path):
    target = random_target(vocab=300, gated=gated, tied=tied, encoder_layers=11, decoder_layers=3)
    stored = open_model(write_file(tmp_path / "any name", target, step=1234))
    expected = {"vocab_size": 300, "d_model": 16, "num_heads": 4, "head_dim": 6, "d_ff": 40, "ffn": ffn}
    expected |= {"num_encoder_layers": 11, "num_layers": 3, "tie_embeddings": tied, "scale_attention": False}
    assert {key: getattr(stored.config, key) for key in expected} == expected
    assert stored.step == 1234


@pytest.mark.parametrize("kvstore", KVSTORES)
def test_every_kvstore_is_the_folder_beside_the_file(kvstore, tmp_path):
    assert_holds(read(write_sharded(tmp_path, TARGET, kvstore=kvstore)), TARGET)


@pytest.mark.parametrize("write", [write_sharded, lambda home, target: write_file(home / "checkpoint_7", target)])
def test_each_device_gets_its_part_and_the_padding_is_zero(write, tmp_path):
    target = random_target(vocab=50)  # The second half of the padded table lies past the stored one.
    params = read(write(tmp_path, target), mesh_of(2, 2, 2))
    assert {shard.data.shape for shard in params["output"]["table"].addressable_shards} == {(64, 8)}
    assert_holds(params, target)


def test_a_part_is_read_from_its_own_chunks_alone(folder):
    (folder / DOWN_FOLDER / "1.1").write_bytes(b"not gzip")
    read_part = read_index(folder / "checkpoint").params[DOWN].open()
    np.testing.assert_array_equal(read_part(np.s_[:20, :]), TARGET[DOWN][:20])
    with pytest.raises(UserError, match="damaged"):
        read_part(np.s_[20:, :])


def test_bfloat16_and_its_old_spelling(tmp_path):
    rounded = {name: array.astype(jnp.bfloat16) for name, array in TARGET.items()}
    bits = {name: array.view(np.uint16) if array.ndim == 2 else array for name, array in rounded.items()}
    assert_holds(read(write_sharded(tmp_path / "new", rounded)), rounded)
    assert_holds(read(write_sharded(tmp_path / "old", bits, version=2)), rounded)
    assert_refused(write_file(tmp_path / "checkpoint_1", bits), "of type uint16")


def test_an_optax_state_a_plain_flax_file_and_arrays_that_flax_cut(tmp_path, monkeypatch):
    state = serialization.to_state_dict(jax.device_get(optax.adamw(1e-3).init({"kernel": TARGET[DOWN]})))
    assert_holds(read(write_file(tmp_path / "optax", TARGET, param_states=state)), TARGET)
    assert_holds(read(write_file(tmp_path / "plain", TARGET, version=0)), TARGET)
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 1000)
    file = write_file(tmp_path / "cut", TARGET)
    assert b"__msgpack_chunked_array__" in file.read_bytes()
    assert_holds(read(file), TARGET)


def test_a_model_folder_gives_its_newest_and_says_so(folder, capsys):
    model = folder.parent
    write_file(model / "checkpoint_10" / "checkpoint", TARGET, step=10)
    write_file(model / "checkpoint_20.tmp-1700000000" / "checkpoint", TARGET, step=20)
    assert open_model(model).step == 10
    assert "Using checkpoint_10, the newest" in capsys.readouterr().err
    assert [open_model(name).step for name in (f"{model}@7", folder, folder / "checkpoint")] == [7, 7, 7]
    assert_refused(f"{model}@best", "no T5X checkpoint of step best", "10, 7")
    (model / "checkpoint_30").mkdir()
    assert_refused(model, "checkpoint_30 is not a whole T5X checkpoint")


@pytest.mark.parametrize(
    ("binding", "ffn"),
    [
        ("network.T5Config.mlp_activations = ('swish', 'linear')", "swiglu"),
        ("# mlp_activations = ('relu',)\r\nT5Config.mlp_activations = \\\r\n    ['relu', 'linear']", "reglu"),
        ("# Parameters:\rT5Config.mlp_activations = ('silu', 'linear')", "swiglu"),
        ("# no word of it", "geglu"),
    ],
)
def test_the_activation_is_that_of_config_gin(binding, ffn, folder):
    (folder.parent / "config.gin").write_text(f"DROPOUT_RATE = 0.0\n{binding}\n", encoding="utf-8-sig")
    assert open_model(folder).config.ffn == ffn


@pytest.mark.parametrize(("names", "cause"), [("'tanh', 'linear'", "not implemented"), ("'relu',", "are gated")])
def test_other_activations_are_refused(names, cause, folder):
    (folder.parent / "config.gin").write_text(f"T5Config.mlp_activations = ({names})\n")
    assert_refused(folder, "config.gin", cause)


@pytest.mark.parametrize("path", ["../other", "{outside}", "..", "", "a/../../other", "other\0", 7])
@pytest.mark.parametrize("kvstore", ["file", "old gfile"])
def test_a_description_cannot_lead_outside_the_folder(path, kvstore, folder):
    outside = shutil.copytree(folder / DOWN_FOLDER, folder.parent / "other")
    describe(folder, **KVSTORES[kvstore](path.format(outside=outside) if isinstance(path, str) else [path]))
    assert_refused(folder, DOWN, "Only folders beside the file are read")


def test_other_drivers_and_links_to_other_folders_are_refused(folder):
    outside = (folder / DOWN_FOLDER).rename(folder.parent / "other")
    (folder / DOWN_FOLDER).symlink_to(outside)
    assert_refused(folder, "is a link")
    for kvstore in (f"file://{outside}/", {"driver": "ocdbt", "base": f"file://{outside}/"}, {"driver": "memory"}):
        describe(folder, kvstore=kvstore)
        assert_refused(folder, "has the kvstore")
    describe(folder, driver="n5")
    assert_refused(folder, "Only zarr")


def test_files_that_are_links_are_read_as_in_the_hubs_cache(folder, tmp_path):
    for file in list((folder / DOWN_FOLDER).iterdir()):
        file.symlink_to(file.rename(tmp_path / file.name))
    assert_holds(read(folder), TARGET)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def edit_zarray(array, **changes):
    (array / ".zarray").write_text(json.dumps(json.loads((array / ".zarray").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "is missing"),
        (lambda array: (array / ".zarray").unlink(), "hidden file .zarray"),
        (lambda array: (array / ".zarray").write_text("{"), "is damaged"),
        (lambda array: (array / "1.0").unlink(), "chunk files are missing"),
        (lambda array: (array / "1.0").write_bytes(b""), "is damaged"),
        (lambda array: (array / "1.0").write_bytes((array / "1.0").read_bytes()[:-30]), "is damaged"),
        (lambda array: flip_a_bit(array / "1.0"), "is damaged"),
        (lambda array: edit_zarray(array, shape=[20, 16]), "its shape is (20, 16)"),
        (lambda array: edit_zarray(array, chunks=[10**6, 10**6]), "larger than the array"),
    ],
)
def test_a_damaged_array_is_named(damage, cause, folder):
    damage(folder / DOWN_FOLDER)
    assert_refused(folder, DOWN_FOLDER, cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut short"),
        (b"<html>Not found</html>", "not a T5X checkpoint"),
        (b'model_checkpoint_path: "model.ckpt-0"\n', "TensorFlow"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x81\xa1a" * 5000, "not a T5X checkpoint"),
        (serialization.to_bytes({"params": {"kernel": np.ones(3)}}), "no parameters under optimizer/target"),
        (serialization.to_bytes({"version": 4, "optimizer": {}}), "format version 4"),
        (serialization.to_bytes({"target": {"kernel": "PLACEHOLDER://target.kernel"}}), "Orbax"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(content, cause, tmp_path):
    (tmp_path / "checkpoint").write_bytes(content)
    assert_refused(tmp_path, cause)


def test_a_checkpoint_that_orbax_wrote(tmp_path):
    state = write_with_orbax(tmp_path, TARGET, step=5) / "state"
    (tmp_path / "config.gin").write_text("T5Config.mlp_activations = ('relu', 'linear')")
    stored = open_model(tmp_path)
    assert (stored.step, stored.config.ffn) == (5, "reglu")
    assert_holds(stored.params(mesh_of()), TARGET)
    largest = max(state.glob("ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert_refused(tmp_path, "is damaged")
    (state / "manifest.ocdbt").unlink()
    assert_refused(tmp_path, "Orbax", "has no manifest.ocdbt")


def test_no_name_in_orbaxs_database_can_leave_its_folder(tmp_path):
    """Its data files are read through this kvstore, by names that the database gives."""
    (tmp_path / "state").mkdir()
    (tmp_path / "other").write_text("private")
    files = tensorstore.KvStore.open(store_spec(tmp_path / "state")).result()
    for name in ("../other", "d/../../other", str(tmp_path / "other")):
        with contextlib.suppress(ValueError):
            assert files.read(name).result().state == "missing"


def test_a_cut_or_garbled_file_raises_nothing_but_a_user_error(folder):
    file, random = folder / "checkpoint", np.random.default_rng(0)
    whole = file.read_bytes()
    for length in random.integers(1, len(whole), 20):
        file.write_bytes(whole[:length])
        assert_refused(folder, "cut short")
    refused = 0
    for place, byte in zip(random.integers(0, len(whole), 150), random.integers(0, 256, 150), strict=True):
        file.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            open_model(folder)
        except UserError:
            refused += 1
    assert refused > 50  # The rest hit values, or parts of a description that are not used.


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"encoder/encoder/mlp/wo/kernel": np.ones((40, 2, 16))}, "scanned layers"),
        ({"encoder/layers_0/relpos_bias/rel_embedding": np.ones((4, 32))}, "a relative bias in each layer"),
        ({"encoder/layers_1/mlp/router/router_weights/w/kernel": np.ones((16, 8))}, "experts"),
        ({"encoder/relpos_bias/rel_embedding": None}, "lacks encoder/relpos_bias"),
        ({"encoder/layers_0/attention/query/kernel": np.ones((16, 4, 6))}, "where T5 has a matrix"),
        ({DOWN: None}, f"missing tensors: {DOWN}"),
        ({"encoder/layers_0/mlp/wo/bias": np.ones(16)}, "unexpected tensors: encoder/layers_0/mlp/wo/bias"),
        ({"encoder/layers_99999/mlp/wo/kernel": np.ones(16)}, "past the limit"),
        ({DOWN: np.ones((16, 40))}, "the other arrays give (40, 16)"),
        ({DOWN: np.ones((40, 16), np.int8)}, "quantised"),
        ({DOWN: np.full((40, 16), np.nan)}, "not finite"),
    ],
)
def test_another_model_is_refused_by_name(changes, cause, tmp_path):
    target = {name: array for name, array in (TARGET | changes).items() if array is not None}
    assert_refused(write_file(tmp_path / "checkpoint_7", target), cause)


def test_a_tokenizer_beside_it_comes_first(folder, tmp_path):
    processor = write_mt5_like(folder.parent / "sentencepiece.model", size=80, byte_fallback=False)
    tokenizer = open_model(folder).tokenizer()
    assert tokenizer.encode(["the value"]) == [processor.encode("the value")]
    assert tokenizer.sentinel_ids == tuple(range(179, 79, -1))


def test_the_size_names_a_published_vocabulary(tmp_path, monkeypatch, capsys):
    def open_with(vocab):
        return open_model(write_file(tmp_path / f"checkpoint_{vocab}", random_target(vocab)))

    assert open_with(384).tokenizer().vocab_size == 384
    assert "ByT5's bytes are used" in capsys.readouterr().err
    with pytest.raises(UserError, match=re.escape(f"trained with to {tmp_path / 'spiece.model'}")):
        open_with(500).tokenizer()
    monkeypatch.setattr(vocabulary, "load_tokenizer", {"google-t5/t5-small": byte_tokenizer(True)}.__getitem__)
    assert open_with(32_128).tokenizer().fingerprint == byte_tokenizer(True).fingerprint
    assert "T5's vocabulary is used, from google-t5/t5-small" in capsys.readouterr().err


def test_inspect_and_export_take_it(folder, tmp_path, command):
    status, output, _ = command("inspect", write_file(tmp_path / "tiny.checkpoint_0", TARGET), "--json")
    assert status == 0 and str(sum(array.size for array in TARGET.values())) in output
    assert command("export", folder, tmp_path / "exported")[0] == 0
    assert_holds(read(tmp_path / "exported"), TARGET)


@pytest.mark.slow
def test_generate_evaluate_and_train_take_it(folder, tmp_path, command):
    assert command("generate", folder.parent, "A <extra_id_0>", "--max-new-tokens", 2)[0] == 0
    (tmp_path / "rows.tsv").write_text("sentence\tlabel\nfine\t1\ndull\t0\n")
    status, output, _ = command("evaluate", folder, "--task", "sst2", "--data", tmp_path / "rows.tsv", "--json")
    assert status == 0 and json.loads(output)["step"] == 7
    small = ("steps=1", "batch_size=8", "length=32", "eval.batches=1", "data.tokenizer=null")
    still = "optimizer.learning_rate=1e-30"
    lm = llm_jax.train("t5/tiny", *small, still, f"run_dir={tmp_path / 'run'}", init_from=folder)
    assert_holds(lm.params, TARGET)
