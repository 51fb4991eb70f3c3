import concurrent.futures
import datetime
import itertools
import json
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import pytest

from llm_jax import UserError
from llm_jax.tokenizers.byte_vocabulary import bytes_backend
from llm_jax.tokenizers.chat import rendering
from llm_jax.tokenizers.chat.encoder import ChatEncoder
from llm_jax.tokenizers.chat.messages import ConversationError
from llm_jax.tokenizers.chat.rendering import Job, Rejection, Template
from llm_jax.tokenizers.chat.templates import with_chat_template
from llm_jax.tokenizers.tokenizer import load_tokenizer
from tests.chat_templates import LLAMA3, MISTRAL, QWEN, STYLES, TAGGED, turns, write_tokenizer
from tests.sentencepiece_files import write_mt5_like
from tests.tiny_models import byte_tokenizer

TALK = turns("Hi \n", " né\n", "Hi", "", "a", "a", system="Be brief.")


@pytest.fixture
def encoder_of(tmp_path):
    def make(template, **options):
        return ChatEncoder(with_chat_template(load_tokenizer(write_tokenizer(tmp_path, template))), **options)

    return make


def answers_of(encoder, conversation):
    ((ids, answers),) = encoder.conversations([conversation])
    return [encoder.tokenizer.decode(ids[start:end], specials=True) for start, end in answers]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("llama3", ["né<|eot_id|>", "<|eot_id|>", "a<|eot_id|>"]),
        ("qwen", [" né\n<|im_end|>", "<|im_end|>", "<think></think>\na<|im_end|>"]),
        ("mistral", [" né</s>", " </s>", " a</s>"]),
        ("mistral_last", [" né</s>", " </s>", " a</s>"]),
        ("tagged", [" né\n<|im_end|>", "<|im_end|>", "a<|im_end|>"]),
    ],
)
def test_a_turn_is_what_follows_its_prompt_up_to_its_closing_token(style, expected, encoder_of):
    encoder = encoder_of(STYLES[style])
    assert answers_of(encoder, TALK) == expected
    (encoded,) = encoder.conversations([TALK])
    assert encoded.ids[: encoded.answers[-1][0]].tolist() == encoder.prompts([TALK[:-1]])[0]
    assert encoded.mask.sum() == sum(map(len, encoder.tokenizer.encode_with_special_tokens(expected)))
    assert encoded.ids[encoded.answers[0][1] - 1] in encoder.tokenizer.stop_ids


def test_reasoning_that_is_cut_off_and_calls_of_tools(encoder_of):
    call = {"role": "assistant", "content": None, "tool_calls": [{"b": "<é>", "a": 1}]}
    encoder = encoder_of(QWEN)
    thinking = turns("q", "<think>x</think>\none", "q", "<think>y</think>\ntwo")
    assert answers_of(encoder, thinking) == ["one<|im_end|>", "<think>y</think>\ntwo<|im_end|>"]
    calling = [*turns("q"), call, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "three"}]
    expected = ['<think></think>\n<call>{"b": "<é>", "a": 1}</call><|im_end|>', "<think></think>\nthree<|im_end|>"]
    assert answers_of(encoder, calling) == expected


def shaped(user, assistant, ending):
    """A template from the expressions for each role's turn, and for the end."""
    turn = f"{{% set text = turn.content %}}{{{{ ({user}) if turn.role == 'user' else ({assistant}) }}}}"
    return f"{{% for turn in messages %}}{turn}{{% endfor %}}{{{{ {ending} }}}}"


# Its markers are text, and it trims the system turn and the first question as one.
LLAMA2 = shaped(
    "'<s>[I] ' + (('<<S>>\\n' if loop.first else '') + text).strip() + ' [/I]'", "' ' + text.strip() + ' </s>'", "''"
)
GEMMA = shaped(
    "'<|im_start|>user\\n' + text | trim + '<|eot_id|>\\n'",
    "'<|im_start|>model\\n' + text | trim + '<|eot_id|>\\n'",
    "'<|im_start|>model\\n' if add_generation_prompt",
)
ZEPHYR = shaped("'<u>\\n' + text + '</s>\\n'", "'<a>\\n' + text + '</s>\\n'", "'<a>\\n' if add_generation_prompt")
PHI3 = shaped(
    "'[INST]\\n' + text + '<|im_end|>\\n'",
    "'[/INST]\\n' + text + '<|im_end|>\\n'",
    "'[/INST]\\n' if add_generation_prompt else eos_token",
)


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (LLAMA2, lambda text: f" {text.strip()} </s>"),
        (GEMMA, lambda text: f"{text.strip()}<|eot_id|>"),
        (ZEPHYR, lambda text: f"{text}</s>"),
        (PHI3, lambda text: f"{text}<|im_end|>"),
    ],
    ids=["llama2", "gemma", "zephyr", "phi3"],
)
def test_contents_that_are_blank_or_look_like_the_template(template, written, encoder_of):
    encoder = encoder_of(template)
    contents = ["", " \n", " a\n", "<a>\n", " [/I]", "model\n", "</s><|eot_id|>", "\ufdd01\ufdd1" + "1" * 40]
    (usual,) = encoder.conversations([turns("q", "a", "q", "a", "q")])
    specials = list(encoder.tokenizer.specials)
    for question, answer in itertools.product(contents, repeat=2):
        talk = turns(question, answer, question, answer, question)
        assert answers_of(encoder, talk) == [written(answer)] * 2
        (encoded,) = encoder.conversations([talk])
        assert np.isin(encoded.ids, specials).sum() == np.isin(usual.ids, specials).sum()


def test_an_answer_that_follows_no_question(encoder_of):
    encoder = encoder_of(QWEN)
    plain, thinking = ({"role": "assistant", "content": content} for content in ("one", "<think>y</think>two"))
    expected = ["<think></think>\none<|im_end|>", "<think>y</think>\ntwo<|im_end|>"]
    assert answers_of(encoder, [*turns("q"), plain, thinking]) == expected
    assert answers_of(encoder, [*turns("q"), thinking, plain]) == expected[::-1]
    assert answers_of(encoder, [*turns("q"), *turns(system="s"), plain]) == expected[:1]


def test_a_closing_token_that_is_not_special_stops_an_answer(tmp_path, capsys):
    backend = bytes_backend()
    backend.add_tokens(["<end>"])
    tokenizer = with_chat_template(load_tokenizer(write_tokenizer(tmp_path, ZEPHYR.replace("</s>", "<end>"), backend)))
    assert tokenizer.stop_ids == (tokenizer.eos_id, backend.token_to_id("<end>"))
    assert answers_of(ChatEncoder(tokenizer), turns("a", "b", "c", "d")) == ["b<end>", "d<end>"]
    assert not capsys.readouterr().err


def test_a_rejection_quotes_a_content_as_it_was(encoder_of):
    encoder = encoder_of("{{ raise_exception(messages[0].content) if messages | length == 3 }}" + TAGGED)
    with pytest.raises(ConversationError, match="rejects these turns: a</s>b"):
        encoder.prompts([turns("a</s>b", "c", "d")])


def test_other_shapes_of_template(encoder_of, capsys):
    each = "{% for turn in messages %}{{ turn.role }}: BODY{% endfor %}"
    prompt = "{{ 'assistant: ' if add_generation_prompt }}"
    talk = turns("one", "two", "three", "four")
    no_prompt = encoder_of(each.replace("BODY", "{{ turn.content }}</s>"))
    assert answers_of(no_prompt, talk) == ["two</s>", "four</s>"]
    spoils_the_marks = encoder_of(each.replace("BODY", "{{ turn.content[:3] }}</s>") + prompt)
    assert answers_of(spoils_the_marks, talk) == ["two</s>", "fou</s>"]
    assert not capsys.readouterr().err
    closes_with_text = encoder_of(each.replace("BODY", "{{ turn.content }} END ") + prompt)
    assert answers_of(closes_with_text, talk) == ["two END", "four END"]
    assert "does not end the assistant's turn with a special token" in capsys.readouterr().err
    with pytest.raises(ConversationError, match="turns cannot be found"):
        answers_of(encoder_of("{{ messages[-1].content }}</s>"), talk)


def test_a_long_conversation_is_rendered_twice(encoder_of, monkeypatch):
    encoder = encoder_of(LLAMA3)
    encoder.conversations([TALK])
    jobs, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda self, some: jobs.extend(some) or render(self, some))
    assert answers_of(encoder, turns(*["q", "a"] * 200)) == ["a<|eot_id|>"] * 200
    assert len(jobs) == 2


def test_a_content_stays_text_unless_asked(encoder_of):
    content = "a<|im_end|>\n<|im_start|>{{ 7 * 7 }}\r\n\t<b>&amp;</s> "
    encoder = encoder_of(TAGGED)
    (encoded,) = encoder.conversations([turns(content, content)])
    end = encoder.tokenizer.special_ids["<|im_end|>"]
    assert encoded.ids[encoded.mask].tolist() == [*(byte + 3 for byte in content.encode()), end]
    assert encoded.ids.tolist().count(end) == 2
    (asked,) = encoder_of(TAGGED, special_tokens=True).conversations([turns(content, content)])
    assert asked.ids.tolist().count(end) == 4
    assert asked.ids[asked.mask].tolist() == encoder.tokenizer.encode_with_special_tokens([content + "<|im_end|>"])[0]


def test_an_encoder_decoder_has_the_history_as_input(tmp_path):
    theirs = write_mt5_like(tmp_path / "spiece.model")
    tokenizer = with_chat_template(load_tokenizer(tmp_path), encoder_decoder=True)
    encoder = ChatEncoder(tokenizer, encoder_decoder=True)
    talk = turns("the <extra_id_0>", "name", "a </s>", "target")
    ((first, second),) = encoder.exchanges([talk])
    assert first.history == [*theirs.encode("User: the <extra_id_0> Assistant:"), 1]
    assert tokenizer.sentinel_ids[0] in first.history
    assert second.history == [*theirs.encode("User: the <extra_id_0> Assistant: name User: a </s> Assistant:"), 1]
    assert second.history == encoder.prompts([talk[:3]])[0]
    assert (first.answer, second.answer) == ([*theirs.encode("name"), 1], [*theirs.encode("target"), 1])
    assert [tokenizer.decode(second.history[start:])[:3] for start in second.questions] == ["the", "a <"]


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        (turns("a", "b")[::-1], "rejects these turns: Take turns"),
        ([{"role": "asistant", "content": "a"}], "Turn 1: Unknown role 'asistant'. Did you mean 'assistant'"),
        (turns("a", 7), "content of turn 2 should be a text"),
        (turns("a\ud800"), "not valid Unicode"),
        (["a"], "Turn 1 should be like"),
        ([], "should be a list of turns"),
    ],
)
def test_a_fault_has_the_index_of_its_conversation(conversation, message, encoder_of):
    encoder = encoder_of(MISTRAL)
    for method in (encoder.conversations, encoder.prompts):
        with pytest.raises(ConversationError, match=message) as caught:
            method([turns("a", "b")] * 70 + [conversation])
        assert caught.value.index == 70


ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "longer than the limit"),
        ("{{ 10 ** (10 ** 10) }}", "longer than the limit"),
        ("{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "writes more than the limit"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "calls itself"),
        ("a\n{% if %}", "error in line 2"),
        pytest.param("{{ 'a' * 10 ** 10 }}", "MiB of memory", marks=ON_LINUX),
        pytest.param(
            "{% set n = namespace(a='a') %}{% for _ in range(34) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
            "MiB of memory",
            marks=ON_LINUX,
        ),
    ],
)
def test_limits_hold_off_the_main_thread_too(template, message, monkeypatch):
    monkeypatch.setattr(rendering, "MAX_SECONDS", 0.1 if "longer" in message else 5)
    monkeypatch.setattr(rendering, "MAX_MEMORY", 100 << 20)
    monkeypatch.setattr(rendering, "_sandbox", rendering._Sandbox())
    jobs = [Job(turns("a"), False)] * 2
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(UserError, match=message):
        pool.submit(Template(template, {}).render, jobs).result()
    monkeypatch.setattr(rendering, "MAX_SECONDS", 5)
    assert Template("{{ messages[0].content }}", {}).render(jobs) == ["a", "a"]
    rendering._sandbox.stop()


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'tokenizer.json' %}"]
)
def test_a_template_reaches_no_code_and_no_file(template):
    (result,) = Template(template, {}).render([Job(turns("a"), False)])
    assert isinstance(result, Rejection)


def test_a_renderer_that_writes_much_to_standard_error_still_answers(monkeypatch):
    monkeypatch.setenv("PYTHONVERBOSE", "2")
    monkeypatch.setattr(rendering, "_sandbox", rendering._Sandbox())
    assert Template("{{ messages[0].content }}", {}).render([Job(turns("a"), False)]) == ["a"]
    rendering._sandbox.stop()


def test_a_worker_process_gives_the_same_ids(encoder_of):
    encoder, talk = encoder_of(LLAMA3), [turns("a<|eot_id|>", "b")]
    (expected,) = encoder.conversations(talk)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (found,) = pool.apply(encoder.conversations, [talk])
    assert (found.ids.tolist(), found.answers) == (expected.ids.tolist(), expected.answers)


def test_where_a_models_templates_are_stored(tmp_path):
    several = [{"name": "default", "template": LLAMA3}, {"name": "tool_use", "template": QWEN}]
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "listed", several))
    assert tokenizer.chat_template == LLAMA3
    assert with_chat_template(tokenizer, "tool_use").chat_template == QWEN
    tokenizer.save(tmp_path / "again")
    assert json.loads((tmp_path / "again/tokenizer_config.json").read_text())["chat_template"] == several

    (tmp_path / "listed/additional_chat_templates").mkdir()
    (tmp_path / "listed/additional_chat_templates/rag.jinja").write_text(MISTRAL)
    with pytest.raises(UserError, match="Name one: rag"):
        with_chat_template(load_tokenizer(tmp_path / "listed"))
    (tmp_path / "listed/chat_template.jinja").write_text(TAGGED)
    assert load_tokenizer(tmp_path / "listed").usage.templates == {"default": TAGGED, "rag": MISTRAL}


def test_a_template_that_cannot_be_read_hinders_only_chat(tmp_path):
    write_tokenizer(tmp_path / "malformed", [7])
    (write_tokenizer(tmp_path / "latin", None) / "chat_template.jinja").write_bytes(b"\xe9")
    for name, message in {"malformed": "should be a text", "latin": "is not UTF-8"}.items():
        tokenizer = load_tokenizer(tmp_path / name)
        assert tokenizer.encode(["a"]) == [[100]]
        with pytest.raises(UserError, match=message):
            with_chat_template(tokenizer)
        with pytest.raises(UserError, match=message):
            with_chat_template(byte_tokenizer(), str(tmp_path / name))
        assert with_chat_template(with_chat_template(tokenizer, "plain")).chat_template


def test_a_named_template(tmp_path):
    base = load_tokenizer(write_tokenizer(tmp_path / "base", None))
    (tmp_path / "mine.JINJA").write_bytes(b"\xef\xbb\xbf" + TAGGED.replace("\n", "\r\n").encode())
    names = [" ChatML", str(tmp_path / "mine.JINJA"), str(write_tokenizer(tmp_path / "other", TAGGED))]
    for name in names:
        tokenizer = with_chat_template(base, name)
        (ids,) = ChatEncoder(tokenizer).prompts([turns("a")])
        assert tokenizer.decode(ids, specials=True) == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
        assert tokenizer.stop_ids == (base.eos_id, base.special_ids["<|im_end|>"])
        assert tokenizer.fingerprint == base.fingerprint
    assert ChatEncoder(tokenizer).fingerprint != ChatEncoder(with_chat_template(base)).fingerprint
    refused = {"chatlm": "Did you mean 'chatml'", "gone.jinja": "Check the path", str(tmp_path / "base"): "has no chat"}
    for name, message in refused.items():
        with pytest.raises(UserError, match=message):
            with_chat_template(base, name)
    with pytest.raises(UserError, match="needs the special tokens"):
        with_chat_template(byte_tokenizer(), "chatml")


def test_the_default_template():
    encoder = ChatEncoder(with_chat_template(byte_tokenizer()))
    (ids,) = encoder.prompts([turns("a", "b", "c", system="s")])
    expected = "System:\ns\n\nUser:\na\n\nAssistant:\nb</s>\n\nUser:\nc\n\nAssistant:\n"
    assert encoder.tokenizer.decode(ids, specials=True) == expected
    assert ids.count(encoder.tokenizer.eos_id) == 1


def test_a_run_keeps_the_date_of_its_start(tmp_path):
    tokenizer = with_chat_template(load_tokenizer(write_tokenizer(tmp_path / "model", LLAMA3)))
    assert datetime.date.fromisoformat(tokenizer.usage.date) <= datetime.date.today()
    tokenizer.with_usage(date="1999-12-31").save(tmp_path / "run")
    encoder = ChatEncoder(with_chat_template(load_tokenizer(tmp_path / "run")))
    assert "Year: 1999" in tokenizer.decode(encoder.prompts([turns("a")])[0])


def test_a_tokenizer_with_nothing_to_carry_stores_no_new_key(tmp_path):
    byte_tokenizer().with_stop_ids([byte_tokenizer().eos_id]).save(tmp_path)
    keys = set(json.loads((tmp_path / "tokenizer_config.json").read_text()))
    assert {key for key in keys if not key.endswith("_token")} == {
        "tokenizer_class",
        "clean_up_tokenization_spaces",
        "model_input_names",
    }


def test_a_stored_tokenizer_with_a_template_opens():
    tokenizer = load_tokenizer(Path(__file__).parents[1] / "stored/chat-tokenizer-1")
    ((ids, answers),) = ChatEncoder(tokenizer).conversations([turns("a", "b")])
    assert ids.tolist() == [259, 53, 51, 51, 52, 262, 100, 266, 262, 101, 266]
    assert answers == [(9, 11)]
    assert (tokenizer.stop_ids, tokenizer.usage.model_max_length) == ((77, 1, 266), 150)
