import io
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
from tokenizers import normalizers

from llm_jax import hub
from llm_jax.tokenizers import sentencepiece_model
from llm_jax.tokenizers.chat.encoder import ChatEncoder
from llm_jax.tokenizers.chat.templates import with_chat_template
from llm_jax.tokenizers.tokenizer import load_tokenizer
from tests.chat_templates import MISTRAL, QWEN, STYLES, TAGGED, turns, write_tokenizer

pytestmark = pytest.mark.reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = [
    turns(" Hi \n", "\n\n12 é 日本語😀 ", "{{ x }}<b>\r\n", "\tdone.\n", system=" Be  brief. "),
    turns("", "", "a", " ", system=""),
    turns("q", "<think>\nx\n</think>\n\none", "q", "<think>y</think>two"),
]


def auto_tokenizer(source):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)


def public_rows():
    file = Path(os.environ.get("LLM_JAX_TEST_DATA", ""), "chat_messages.jsonl")
    if not file.is_file():
        pytest.skip("needs chat_messages.jsonl in LLM_JAX_TEST_DATA")
    return [json.loads(line)["messages"] for line in file.read_bytes().splitlines()]


def assert_same_ids(ours, theirs, conversations):
    encoder = ChatEncoder(with_chat_template(ours))
    encoded = encoder.conversations(conversations)
    assert [row.ids.tolist() for row in encoded] == theirs.apply_chat_template(conversations)["input_ids"]
    questions = [conversation[:-1] for conversation in conversations]
    assert encoder.prompts(questions) == theirs.apply_chat_template(questions, add_generation_prompt=True)["input_ids"]
    return encoded


def test_smollm2s_own_template():
    encoded = assert_same_ids(load_tokenizer(MODEL), auto_tokenizer(MODEL), public_rows())
    assert len(encoded) == 100
    assert sum(len(row.ids) for row in encoded[:10]) == 4_993
    assert sum(row.mask.sum() for row in encoded[:10]) == 4_328


@pytest.mark.parametrize("rows", [lambda: AWKWARD, public_rows], ids=["awkward", "public"])
def test_other_styles_on_smollm2s_vocabulary(rows, tmp_path):
    conversations = rows()
    backend = tokenizers.Tokenizer.from_file(str(hub.locate(MODEL, ["tokenizer.json"]) / "tokenizer.json"))
    write_tokenizer(tmp_path, TAGGED, backend)
    ours, theirs = load_tokenizer(tmp_path), auto_tokenizer(tmp_path)
    masks = theirs.apply_chat_template(conversations, return_assistant_tokens_mask=True)["assistant_masks"]
    assert [row.mask.tolist() for row in ChatEncoder(ours).conversations(conversations)] == masks
    for template in STYLES.values():
        theirs.chat_template = template
        assert_same_ids(ours.with_usage(templates={"default": template}), theirs, conversations)


@pytest.fixture(scope="module")
def llama_like():
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["assignment"].splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return trained.getvalue()


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
@pytest.mark.parametrize("prepends_in_normalizer", [False, True])
def test_sentencepieces_spaces_also_in_an_export(model_type, settings, prepends_in_normalizer, llama_like, tmp_path):
    backend, _ = sentencepiece_model.convert(llama_like)
    if prepends_in_normalizer:  # as in Llama 2's files
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    source, exported = tmp_path / "source", tmp_path / "exported"
    write_tokenizer(source, MISTRAL, backend, tokenizer_class="LlamaTokenizer", **settings)
    exported.mkdir()
    for folder in (source, exported):
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    load_tokenizer(source).save(tmp_path / "run")
    ours = load_tokenizer(tmp_path / "run")
    ours.for_export().save(exported)
    for folder in (source, exported):
        assert_same_ids(ours, auto_tokenizer(folder), AWKWARD)


def test_a_token_that_only_config_json_names_is_no_variable(tmp_path):
    write_tokenizer(tmp_path / "source", QWEN, bos_token=None, sep_token="[INST]")
    (tmp_path / "source/config.json").write_text(json.dumps({"model_type": "llama", "bos_token_id": 259}))
    load_tokenizer(tmp_path / "source").save(tmp_path / "saved")
    ours = load_tokenizer(tmp_path / "saved")
    assert ours.bos_id == 259
    for folder in ("source", "saved"):
        theirs = auto_tokenizer(tmp_path / folder)
        assert_same_ids(ours, theirs, AWKWARD)
        assert ours.template_variables == theirs.special_tokens_map


def test_what_an_export_keeps(tmp_path):
    load_tokenizer(MODEL).with_stop_ids([0]).for_export().save(tmp_path)
    before, after = auto_tokenizer(MODEL), auto_tokenizer(tmp_path)
    for name in ("chat_template", "model_max_length", "special_tokens_map", "added_tokens_decoder"):
        assert getattr(after, name) == getattr(before, name)
    assert sorted(after.all_special_tokens) == sorted(before.all_special_tokens)


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
def test_the_default_template_and_special_tokens_in_a_prompt(model, tmp_path):
    ours = with_chat_template(load_tokenizer(model))
    ours.save(tmp_path)
    assert_same_ids(ours, auto_tokenizer(tmp_path), AWKWARD)
    prompts = ["a</s> b <pad><extra_id_0> c", "<|im_start|>user\n 12<|im_end|><|endoftext|>", "none"]
    expected = auto_tokenizer(model)(prompts, add_special_tokens=False).input_ids
    assert ours.encode_with_special_tokens(prompts) == expected
