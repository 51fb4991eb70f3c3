import json
import os
import pty
import re
import select
import subprocess
import sys

import jax
import numpy as np
import pytest

import llm_jax
from llm_jax import UserError
from llm_jax.cli.sample import write_sample
from llm_jax.inference import streaming
from llm_jax.inference.chat import chat_encoder
from llm_jax.inference.dialogue import Dialogue, whole_characters
from llm_jax.inference.options import Options
from llm_jax.inference.prompts import encode_prompts
from llm_jax.interchange.hf_export import export
from llm_jax.tokenizers.tokenizer import load_tokenizer
from tests.chat_templates import MISTRAL, TAGGED, turns, write_tokenizer
from tests.tiny_models import byte_tokenizer, mesh_of, random_params, tiny_config, tiny_model

STOP_IDS = (200, 1, 77)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    settings = {"model_max_length": 150, "additional_special_tokens": ["<|eot_id|>"]}
    tokenizer = load_tokenizer(write_tokenizer(root / "tokenizer", TAGGED, **settings))
    config = tiny_config("llama", num_layers=1)
    export(config, lambda: random_params(config, mesh_of()), tokenizer, STOP_IDS, root / "model")
    return root / "model"


@pytest.fixture(scope="module")
def lm(folder):
    return llm_jax.load(folder, mesh_of())


def test_an_answer_is_the_text_after_the_rendered_prompt(lm, tmp_path):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    (ids,) = encode_prompts(lm.config, lm.tokenizer, [prompt])
    assert len(ids) == 3 + len("user\nHi\nassistant\n")
    (written,) = lm.generate_ids([ids], max_new_tokens=8)
    assert lm.chat([turns("Hi")], max_new_tokens=8) == lm.generate([prompt], max_new_tokens=8)
    assert lm.chat([turns("Hi")], max_new_tokens=8) == [lm.tokenizer.decode(written)] != [""]

    (tmp_path / "mine.jinja").write_text(MISTRAL)
    named = lm.chat([turns("Hello there, you")], chat_template=tmp_path / "mine.jinja", max_new_tokens=8)
    assert named == lm.generate(["<s>[INST] Hello there, you[/INST]"], max_new_tokens=8)


@pytest.mark.parametrize(
    "options", [{}, *(pytest.param(one, marks=pytest.mark.slow) for one in ({"top_k": 9}, {"beams": 2}))]
)
def test_the_templates_closing_token_stops_an_answer(options, lm):
    """The model writes it and nothing else, and its own settings do not name it."""
    closing = lm.tokenizer.special_ids["<|im_end|>"]
    assert closing not in lm.stop_ids
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), lm.current_params())
    params["output"]["table"][closing] = 2
    closes, lengths = lm.replace(params=params), []
    generate_ids = closes.generate_ids

    def record(*arguments, **keywords):
        texts = generate_ids(*arguments, **keywords)
        lengths.extend(map(len, texts))
        return texts

    closes.generate_ids = record
    assert closes.chat([turns("Hi")], max_new_tokens=8, **options) == [""]
    assert lengths == [1]


def test_refusals(lm):
    refused = {
        "even for one": turns("Hi"),
        r"conversations\[1\]: Turn 1: Unknown role 'human'": [turns("a"), [{"role": "human", "content": "a"}]],
        r"conversations\[0\]: A prompt has 219 tokens": [turns("a" * 200)],
        r"conversations\[0\]: The conversation has 1,000,000 characters": [turns("a" * 10**6)],
    }
    for message, conversations in refused.items():
        with pytest.raises(UserError, match=message):
            lm.chat(conversations)
    assert lm.chat([]) == []


def test_a_prompt_gets_no_second_eos():
    config, tokenizer = tiny_config("t5"), byte_tokenizer(True)
    sentinel = tokenizer.sentinel_ids[0]
    rows = encode_prompts(config, tokenizer, ["a</s>b", "a</s>", "a<extra_id_0>"])
    assert rows == [[100, 1, 101, 1], [100, 1], [100, sentinel, 1]]


def assert_kept(model, original, stop_ids=STOP_IDS):
    """`model` may also be a recipe's data."""
    assert getattr(model, "stop_ids", model.tokenizer.stop_ids) == stop_ids
    assert model.tokenizer.chat_template == TAGGED
    assert model.tokenizer.usage.model_max_length == 150
    assert model.tokenizer.usage.listed_tokens == ("<|eot_id|>",)
    assert model.tokenizer.special_ids == original.tokenizer.special_ids


def test_saving_and_exporting_keep_the_template_and_the_stop_ids(lm, tmp_path):
    lm.save(tmp_path / "saved")
    llm_jax.export(tmp_path / "saved", tmp_path / "exported")
    for name in ("saved", "exported"):
        assert_kept(llm_jax.load(tmp_path / name, mesh_of()), lm)


@pytest.mark.slow
def test_a_lora_run_keeps_the_template_and_adds_its_closing_token(folder, lm, tmp_path):
    stop_ids = (*STOP_IDS, lm.tokenizer.special_ids["<|im_end|>"])
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'messages': turns('a', 'b')})}\n" * 40)
    run, sizes = tmp_path / "run", ("batch_size=8", "length=32", "eval.batches=1", "lora.rank=1")
    settings = ["finetune/chat", f"data.train={tmp_path}/a.jsonl", f"init_from={folder}", *sizes, f"run_dir={run}"]
    assert_kept(llm_jax.train(*settings, "steps=1"), lm, stop_ids)
    assert_kept(llm_jax.open_data(*settings, "steps=2"), lm, stop_ids)
    fork = llm_jax.open_data(run / "config.yaml", "steps=3", f"fork_from={run}", f"run_dir={tmp_path}/fork")
    assert_kept(fork, lm, stop_ids)
    for name in ("merged", "adapter"):
        llm_jax.export(run, tmp_path / name, adapter=name == "adapter")
        assert_kept(llm_jax.load(tmp_path / name, mesh_of()), lm, stop_ids)
    assert json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"] == list(stop_ids)


def test_a_runs_closing_sample_has_the_prompt_of_training(folder, lm, tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'messages': turns('a<s>', 'b')})}\n" * 40)
    (tmp_path / "t.jinja").write_text(TAGGED.replace("<|im_end|>", "</s>"))
    settings = [f"data.train={tmp_path}/a.jsonl", f"data.chat_template={tmp_path}/t.jinja", f"init_from={folder}"]
    data = llm_jax.open_data("finetune/chat", *settings, "batch_size=8", "length=32")._data
    asked = []
    monkeypatch.setattr(lm, "generate_ids", lambda prompts, **_: asked.extend(prompts) or [[101]])
    assert write_sample("generate", lm, data) == "<|im_start|>user\na<s></s>\n<|im_start|>assistant\n[b]"
    assert asked == chat_encoder(lm.config, data.tokenizer, None).prompts([turns("a<s>")])


@pytest.mark.parametrize(
    ("family", "changes", "mesh", "options"),
    [
        ("gpt3", {"num_layers": 1, "window": None}, {}, {"temperature": 1.0, "seed": 3}),
        pytest.param("mistral", {"num_layers": 1}, {"data": 2, "tensor": 2}, {}, marks=pytest.mark.slow),
        pytest.param("t5", {"num_layers": 1}, {}, {}, marks=pytest.mark.slow),
        pytest.param("llama", {"num_layers": 1, "prefix_lm": True}, {}, {}, marks=pytest.mark.slow),
    ],
)
def test_streaming_equals_generating_and_compiles_only_at_first(family, changes, mesh, options):
    model = tiny_model(tiny_config(family, **changes), mesh_of(**mesh))
    model.stop_ids = ()
    writer, chosen = model.writer(), Options.parse(options)
    first = list(range(5, 135))
    written = [list(writer.write(first, 6, chosen))]
    programs = streaming._extend._cache_size()
    # One goes on from the cache up to the model's length, one parts from it, and one is all in it.
    later = [first + written[0] + [9] * 50, first[:70] + [7] * 60, first[:70] + [7] * 59]
    written += [list(writer.write(prompt, 6, chosen, place)) for place, prompt in enumerate(later, 1)]
    assert streaming._extend._cache_size() == programs
    assert written == model.generate_ids([first, *later], max_new_tokens=6, **options)


def test_a_character_is_shown_once_it_is_whole():
    tokenizer = byte_tokenizer()
    ids = [byte + 3 for byte in "a😀é".encode() + b"\xffb\xe2"]
    assert list(whole_characters(tokenizer, ids)) == ["a", "", "", "", "😀", "", "é", "", "\ufffdb", "", "\ufffd"]


def test_a_dialogue_drops_its_oldest_exchanges_openly(lm, capsys):
    opening = turns(system="Be brief.")
    dialogue = Dialogue(lm, chat_encoder(lm.config, lm.tokenizer, None), opening, Options(max_new_tokens=4))
    questions = ["a" * 40, "b" * 40, "c" * 40]
    for question in questions:
        assert "dropped" not in capsys.readouterr().err
        answer = "".join(dialogue.answer(question))
    assert "at most 192 tokens, so the oldest exchange is dropped" in capsys.readouterr().err
    assert [turn["content"] for turn in dialogue.history[::2]] == questions[1:]
    assert [answer] == lm.chat([opening + dialogue.history[:-1]], max_new_tokens=4)
    with pytest.raises(UserError, match="Shorten"):
        list(dialogue.answer("d" * 200))
    assert len(dialogue.history) == 4


def test_the_command(command, folder, lm):
    arguments = ["generate", folder, "Hi", "--max-new-tokens", 8, "--json"]
    status, output, errors = command(*arguments, "--chat", "--system", "Be brief.")
    assert status == 0, errors
    assert [json.loads(output)["text"]] == lm.chat([turns("Hi", system="Be brief.")], max_new_tokens=8)
    refused = {
        "Add --chat": ["--system", "a"],
        "not both": ["--chat", "--fill-blanks"],
        "Prompt 2: A prompt has 219 tokens": ["a" * 200, "--chat"],
        "Did you mean 'plain'": ["--chat", "--chat-template", "plane"],
    }
    for message, more in refused.items():
        status, _, errors = command(*arguments, *more)
        assert status == 2 and message in errors


# The command, which owns its terminal, and in which the answer to "wait" waits for Ctrl-C after its first token.
_AT_A_TERMINAL = """
import fcntl, signal, sys, termios, time
from llm_jax.cli.main import main
from llm_jax.inference.dialogue import Dialogue

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
answer = Dialogue.answer

def waiting(self, question):
    for piece in answer(self, question):
        if question == "wait":
            handler = signal.getsignal(signal.SIGINT)
            print("[waiting]", flush=True)
            while signal.getsignal(signal.SIGINT) is handler:
                time.sleep(0.01)
        yield piece

Dialogue.answer = waiting
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_conversation_at_a_terminal(folder, lm):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-c", _AT_A_TERMINAL, "generate", folder, "--chat", "--max-new-tokens", "8"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TERM": "dumb"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}

    def type_and_read(keys, until):
        os.write(ours, keys.encode())
        seen = b""
        while not re.search(until.encode(), seen):
            assert select.select([ours], [], [], 300)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode().replace("\r\n", "\n")

    with subprocess.Popen(arguments, env=environment, start_new_session=True, **streams) as process:
        try:
            prompt = r"\n> $"
            assert "Ctrl-D" in type_and_read("", prompt)
            history = turns("Grüße")
            for following in ("More", "wait"):
                (expected,) = lm.chat([history], max_new_tokens=8)
                shown = type_and_read(history[-1]["content"] + "\n", prompt)
                assert f"\n{llm_jax.terminal.printable(expected)}\n" in shown
                history += turns("", expected, following)[1:]
            type_and_read("wait\n", r"\[waiting\]")
            assert "Stopped." in type_and_read("\x03", prompt)
            assert "Error: A prompt has" in type_and_read("a" * 200 + "\n", r"Shorten it\.\s+> $")
            os.write(ours, b"\x04")
            assert process.wait(300) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
