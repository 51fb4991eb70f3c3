"""Task data in the store: what is made once, what makes it again, and `prepare --task`."""

import contextlib
import datetime
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend
from tokenizers.models import BPE

from llm_jax.data.batches import row_index
from llm_jax.data.config import DataConfig
from llm_jax.data.readers.pairs import Pairs
from llm_jax.data.readers.task_kind import EncodedExample
from llm_jax.data.store import prepare, task_cache, task_examples
from llm_jax.data.store.example_format import to_parts
from llm_jax.data.store.example_store import as_example
from llm_jax.errors import UserError
from llm_jax.objectives.base import Objective
from llm_jax.objectives.batches import open_batches
from llm_jax.tokenizers.chat import templates
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.tokenizers.vocabulary import train_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"


@pytest.fixture(autouse=True)
def everything_is_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(task_cache, "WORTH_STORING", 0)


@pytest.fixture
def with_workers(monkeypatch):
    monkeypatch.setattr(task_examples, "CHUNK", 200)
    monkeypatch.setattr(task_examples, "CHUNKS_WITHOUT_WORKERS", 1)
    monkeypatch.setattr(task_examples, "WORKERS", 2)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def squares(count=60, start=0):
    return [{"input": f"{number} squared", "target": number**2} for number in range(start, start + count)]


def conversation(name, answers=3):
    turns = [(("user", f"{name}?"), ("assistant", f"{name}{number}")) for number in range(answers)]
    return {"messages": [{"role": role, "content": text} for pair in turns for role, text in pair]}


def opened(model="decoder", *, length=48, seed=0, pack=True, given=None, **data):
    return open_batches(
        DataConfig.parse({"tokenizer": "bytes"} | data),
        Objective.parse({"name": "text_to_text", "pack": pack}),
        length=length,
        batch_size=8,
        seed=seed,
        encoder_decoder=model == "encoder-decoder",
        prefix_lm=model == "prefix-lm",
        tokenizer=given,
    )


def seen(data):
    return [data.fingerprint, data.batch(0), data.batch(100), data.eval_batches(2)]


def learned(data, batches):
    rows = (row for batch in batches for row in zip(batch["targets"], batch["weights"], strict=True))
    return {data.tokenizer.decode(targets[weights > 0]) for targets, weights in rows if weights.any()}


def fail(*arguments):
    raise AssertionError("This was done again.")


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_masks_and_marks_come_back_as_they_were_stored(dtype):
    draw = random.Random(0)
    for _ in range(200):
        size = draw.randint(1, 6)
        mask = [draw.random() < 0.6 for _ in range(size)]
        marks = tuple(draw.choices([0, 7, 70_000], k=draw.randint(0, 2)))
        target = draw.choices(range(2**16), k=size)
        example = EncodedExample([5, 6], target, None if all(mask) else mask, marks, draw.random() < 0.5)
        values, sizes = to_parts([example], dtype)
        assert as_example(*np.split(values, np.cumsum(sizes)[:-1])) == example


def test_a_second_start_reads_no_row_and_still_warns(tmp_path, monkeypatch, capsys):
    rows = [*squares(), {"input": "", "target": "a"}, {"input": "b", "target": " "}]
    train = [{"path": write(tmp_path / "a.jsonl", rows)}, {"path": write(tmp_path / "b.jsonl", squares(9))}]
    first = seen(opened(train=train, tokenizer="bpe:280"))
    capsys.readouterr()
    monkeypatch.setattr(Pairs, "read_rows", fail)
    with monkeypatch.context() as patch:
        patch.setattr(row_index, "arrange", fail)
        np.testing.assert_equal(seen(opened(train=train, tokenizer="bpe:280")), first)
    said = capsys.readouterr().err
    assert said.count("\n") == 1 and "a.jsonl, line 61: the input or the target is empty" in said and "are 2." in said

    # The same examples serve, in other rows.
    for change in ({"seed": 1}, {"length": 9}, {"pack": False}, {"holdout": 0.5}):
        batch = opened(train=train, tokenizer="bpe:280", **change).batch(0)
        assert not np.array_equal(batch["tokens"], first[1]["tokens"])


@pytest.mark.parametrize("worth_storing", [0, 10**9])
def test_every_start_says_once_how_the_files_were_understood(tmp_path, monkeypatch, capsys, worth_storing):
    monkeypatch.setattr(task_cache, "WORTH_STORING", worth_storing)
    (tmp_path / "a.csv").write_text("input,target\na,x\ntarget,input\ny,b\n")
    (tmp_path / "b.de").write_text("x\ny\n")
    (tmp_path / "b.en").write_text("a\nb\n")
    for _ in range(2):
        opened(train=[{"path": "a.csv"}, {"path": "b.*"}], tokenizer="chars")
        said = capsys.readouterr().err
        assert (said.count("a.csv, line 3: a second header"), said.count("Took b.de as the inputs")) == (1, 1)


def test_a_warning_that_explains_a_refusal_is_not_lost(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("input,target\na,x\ntarget,input\ny\n")
    with pytest.raises(UserError, match="line 4"):
        opened(train="a.csv")
    assert "line 3: a second header" in capsys.readouterr().err


def test_a_small_table_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(task_cache, "WORTH_STORING", 10_000)
    monkeypatch.setattr(task_examples, "Workers", fail)
    opened(train=write(tmp_path / "a.jsonl", squares(100)), tokenizer="bpe:280")
    assert not (tmp_path / "cache").exists()


def test_a_changed_file_task_tokenizer_or_model_is_noticed(tmp_path, monkeypatch):
    table, task = tmp_path / "a.jsonl", tmp_path / "task.yaml"
    fingerprints = set()

    def check(model="decoder", **options):
        stored = seen(opened(model, train=str(table), task=str(task), **options))
        with monkeypatch.context() as patch:
            patch.setattr(task_cache, "WORTH_STORING", 10**9)
            np.testing.assert_equal(stored, seen(opened(model, train=str(table), task=str(task), **options)))
        assert stored[0] not in fingerprints
        fingerprints.add(stored[0])

    write(table, squares())
    task.write_text('input: "{input} is"')
    check()
    table.write_text(table.read_text().replace("squared", "SQUARED"))
    check()
    task.write_text('input: "{input} IS"')
    check()
    check(tokenizer="chars")
    check("encoder-decoder")


def test_a_special_token_that_now_takes_its_spaces_is_noticed(tmp_path):
    table = write(tmp_path / "a.jsonl", [{"input": "a", "target": "b"}] * 2)
    (tmp_path / "task.yaml").write_text('input: "{input} <mask>"')
    texts = []
    for lstrip in (False, True):
        backend = Backend(BPE({"</s>": 0, "a": 1, "b": 2, " ": 3}, []))
        backend.add_special_tokens([AddedToken("<mask>", lstrip=lstrip, special=True)])
        data = opened(train=table, task="task.yaml", given=Tokenizer(backend, {"eos_token": "</s>"}))
        texts.append(data.batch(0)["tokens"][0, :3].tolist())
    assert texts == [[1, 3, 4], [1, 4, 3]]


def test_a_changed_template_is_noticed(tmp_path):
    table = write(tmp_path / "a.jsonl", [conversation(name) for name in "abc"])
    results = []
    for text in (TEMPLATE, TEMPLATE.replace(":", "="), TEMPLATE + "{# the same ids #}"):
        (tmp_path / "mine.jinja").write_text(text)
        data = opened(train=table, task="chat", chat_template="mine.jinja")
        results.append((data.fingerprint, data.tokenizer.decode(data.batch(0)["tokens"][0, :2])))
    assert [start for _, start in results] == ["u:", "u=", "u:"]
    assert len({fingerprint for fingerprint, _ in results}) == 3
    assert "chat_template" not in DataConfig().model_dump()


def test_damage_in_the_cache_is_mended(tmp_path):
    table = write(tmp_path / "a.jsonl", squares())
    first = seen(opened(train=table))
    for pattern in ("prepared/*/000000.tokens", "rows/*/members", "rows/*/rows.json"):
        (file,) = (tmp_path / "cache/llm_jax").glob(pattern)
        file.write_bytes(b"?" + file.read_bytes()[1:])
        np.testing.assert_equal(seen(opened(train=table)), first)


def test_hosts_that_share_a_cache_do_the_work_once(tmp_path, monkeypatch, capsys):
    table = write(tmp_path / "a.jsonl", squares())
    arranged = []
    arrange = row_index.arrange
    monkeypatch.setattr(row_index, "arrange", lambda *arguments: arranged.append(1) or arrange(*arguments))
    with ThreadPoolExecutor(2) as hosts:
        results = list(hosts.map(lambda _: seen(opened(train=table, tokenizer="bpe:280")), range(2)))
    np.testing.assert_equal(*results)
    said = capsys.readouterr().err
    assert (said.count("Training the tokenizer"), said.count("Tokenising"), len(arranged)) == (1, 1, 1)


@pytest.mark.parametrize(("holdout", "tail"), [(0.1, "d"), (0.4, "cd"), (0.95, "bcd")])
def test_a_conversation_is_never_split_by_the_tail(tmp_path, holdout, tail):
    table = write(tmp_path / "a.jsonl", [conversation(name) for name in "abcd"])
    data = opened("encoder-decoder", train=table, task="chat", holdout=holdout, pack=False)
    answers = {f"{name}{number}" for name in "abcd" for number in range(3)}
    held_out = learned(data, data.eval_batches(9))
    assert held_out == {answer for answer in answers if answer[0] in tail}
    assert learned(data, map(data.batch, range(3))) == answers - held_out


def test_what_has_nothing_left_to_learn_is_left_out_and_counted(tmp_path):
    rows = [conversation("a", 1), conversation("b" * 99, 1), conversation("c", 9), conversation("d", 1)]
    table = write(tmp_path / "a.jsonl", rows)
    data = opened(train=table, task="chat", pack=False, length=64)
    assert (learned(data, [data.batch(0)]), learned(data, data.eval_batches(1))) == ({"a0", "c0c1"}, {"d0"})
    assert dict(data.describe(1))["cut"].startswith("2 of 4 examples are cut by the length; 1 of them have nothing")
    with pytest.raises(UserError, match="anything left to learn"):
        opened(train=table, task="chat", length=4)
    with pytest.raises(UserError, match="one conversation"):
        opened("encoder-decoder", train=write(tmp_path / "b.jsonl", [conversation("a")]), task="chat")


def test_workers_keep_the_order_of_the_rows(tmp_path, monkeypatch, request):
    table = write(tmp_path / "a.jsonl", squares(200))
    alone = seen(opened(train=table))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    request.getfixturevalue("with_workers")
    before = psutil.Process().children()
    np.testing.assert_equal(seen(opened(train=table)), alone)
    assert psutil.Process().children() == before


def test_a_worker_reports_the_first_faulty_row(tmp_path, with_workers):
    lines = [json.dumps(row) for row in squares(30)]
    lines[20] = '{"input": "a", "input": "b", "target": "c"}'
    lines[22] = "{not JSON"  # The reader comes to this one before a worker has seen the other.
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    with pytest.raises(UserError, match=r"a.jsonl, line 21: two columns are named 'input'"):
        opened(train="a.jsonl")


@pytest.mark.parametrize("model", ["decoder", "prefix-lm", "encoder-decoder"])
def test_prepared_parts_give_the_batches_of_the_raw_files(tmp_path, command, model):
    files = [write(tmp_path / f"{part}.jsonl", [conversation(f"{part}{n}") for n in range(9)]) for part in "ab"]
    options = ["--task=chat", "--tokenizer=chars", f"--model-kind={model}", "--out=out"]
    assert command("prepare", *files, *options, "--part=2/2")[1] == "out: part 2/2 is done, and others are not yet.\n"
    with pytest.raises(UserError, match="unfinished"):
        opened(model, train="out", task="chat", tokenizer=None)
    printed = command("prepare", *files, *options, "--part=1/2")[1]
    assert f"in {18 if model == 'decoder' else 54} examples" in printed
    prepared = seen(opened(model, train="out", task="chat", tokenizer=None))
    assert not (tmp_path / "cache/llm_jax/digests").exists()  # No shard was read for it.
    np.testing.assert_equal(prepared, seen(opened(model, train=files, task="chat", tokenizer="chars")))


def test_aligned_files_stay_in_one_shard(tmp_path, command, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_BYTES", 1)
    (tmp_path / "a_target.txt").write_text("x\ny\nz\n")
    (tmp_path / "b_input.txt").write_text("a\nb\nc\n")
    for part in ("2/2", "1/2"):
        assert command("prepare", "*.txt", "--task=null", "--tokenizer=bytes", "--out=out", "--part", part)[0] == 0
    data = opened(train="out", pack=False)
    assert learned(data, [data.batch(0)]) == {" x", " y"}
    for train, targets in (("*.txt", {" x", " y"}), (["a_target.txt", "b_input.txt"], {" a", " b"})):
        data = opened(train=train, pack=False)
        assert learned(data, [data.batch(0)]) == targets


def test_prepared_examples_are_refused_for_anything_else(tmp_path, command):
    table = write(tmp_path / "a.jsonl", squares())
    (tmp_path / "task.yaml").write_text('input: "{input} is"')
    arguments = ["prepare", table, "--tokenizer=bytes", "--out=out"]
    assert command(*arguments, "--task=task.yaml")[0] == 0
    opened("prefix-lm", train="out", task="task.yaml")
    for options, message in [
        ({"task": None}, "Set data.task=task.yaml"),
        ({"model": "encoder-decoder"}, "--model-kind encoder-decoder"),
        ({"tokenizer": "chars"}, "another tokenizer"),
        ({"given": train_tokenizer("chars", [["ab"]])}, "another tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(**{"train": "out", "task": "task.yaml"} | options)
    with pytest.raises(UserError, match=r"is no corpus.*data.task=task.yaml"):
        corpus, causal = DataConfig.parse({"train": "out"}), Objective.parse({"name": "causal_lm"})
        open_batches(corpus, causal, length=8, batch_size=1, seed=0, encoder_decoder=False)
    for options, message in [
        (["--task=null"], "another task"),
        (["--task=task.yaml", "--model-kind=Encoder_Decoder"], "kind of model"),
        (["--task=task.yaml", "--model-kind=encoder"], "Did you mean"),
        (["--task=task.yaml", "--chat-template=plain"], "not conversations"),
        (["--task=task.yaml", "--max-tokens=9"], "for a corpus"),
        (["--task=glue"], "is a suite"),
        (["--model-kind=decoder"], "go with --task"),
        (["--column=input"], "was prepared with"),
    ]:
        status, _, said = command(*arguments, *options)
        assert status == 2 and message in said, said
    (tmp_path / "task.yaml").write_text('input: "{input} was"')
    with pytest.raises(UserError, match="has changed since"):
        opened(train="out", task="task.yaml")


def test_prepared_conversations_keep_their_template_and_its_date(tmp_path, command, monkeypatch):
    table = write(tmp_path / "a.jsonl", [conversation(name, 1) for name in "abc"])
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + TEMPLATE)
    arguments = ["prepare", table, "--task=chat", "--tokenizer=bytes", "--out=out"]
    with monkeypatch.context() as patch:
        earlier = SimpleNamespace(today=lambda: datetime.date(2001, 2, 3))
        patch.setattr(templates, "datetime", SimpleNamespace(date=earlier))
        assert command(*arguments, "--chat-template=dated.jinja")[0] == 0
    assert command(*arguments, "--chat-template=dated.jinja")[0] == 0
    assert "another tokenizer or chat template" in command(*arguments, "--chat-template=plain")[2]
    weights_own = train_tokenizer("bytes", [])
    data = opened(train="out", task="chat", chat_template="dated.jinja", given=weights_own)
    assert data.tokenizer.decode(data.batch(0)["tokens"][0, :4]) == "2001"
    with pytest.raises(UserError, match="another tokenizer or chat template"):
        opened(train="out", task="chat", given=weights_own)


def test_prepared_conversations_serve_a_model_with_further_stop_ids(tmp_path, command):
    """Llama 3 and Qwen list such ids in generation_config.json, which is no part of the tokenizer."""
    table = write(tmp_path / "a.jsonl", [conversation(name) for name in "abc"])
    assert command("prepare", table, "--task=chat", "--tokenizer=bytes", "--out=out")[0] == 0
    weights_own = train_tokenizer("bytes", []).with_stop_ids([1, 0])
    prepared = seen(opened(train="out", task="chat", given=weights_own))
    np.testing.assert_equal(prepared, seen(opened(train=table, task="chat", given=weights_own)))


@pytest.mark.slow
def test_a_killed_preparation_leaves_no_worker_and_goes_on_from_its_whole_shards(tmp_path, command):
    files = [write(tmp_path / "a.jsonl", squares(3)), write(tmp_path / "b.jsonl", squares(6000, start=3))]
    arguments = ["prepare", *files, "--task=null", "--tokenizer=bytes", "--out=out"]
    small = "from llm_jax.data.store import prepare, task_examples as t; prepare.SHARD_BYTES = 1; t.CHUNK = 99"
    script = f"{small}; t.WORKERS = 2; from llm_jax.cli.main import main; main()"
    with psutil.Popen([sys.executable, "-c", script, *arguments], stderr=subprocess.DEVNULL) as preparing:
        while len(workers := preparing.children()) < 2:
            assert preparing.poll() is None
            time.sleep(0.01)
        preparing.kill()
    deadline = time.monotonic() + 60
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    with pytest.raises(UserError, match="unfinished"):
        opened(train="out")
    status, _, said = command(*arguments)
    assert status == 0 and f"Tokenising {files[1]}." in said and files[0] not in said
    np.testing.assert_equal(seen(opened(train="out")), seen(opened(train=files)))


@pytest.mark.slow
def test_a_run_resumes_without_its_templates_file(tmp_path, command):
    table = write(tmp_path / "a.jsonl", [conversation(name) for name in "abc"])
    (tmp_path / "mine.jinja").write_text(TEMPLATE)
    settings = [f"data.train={table}", "data.task=chat", "objective.name=text_to_text", "data.tokenizer=bytes"]
    settings += ["model.num_layers=1", "length=32", "batch_size=8", "run_dir=run", "data.chat_template=mine.jinja"]
    assert command("train", "llama/tiny", *settings, "steps=1")[0] == 0
    (tmp_path / "mine.jinja").unlink()
    status, _, said = command("train", "llama/tiny", *settings, "steps=2")
    assert status == 0 and "Resuming from step 1" in said
    status, _, said = command("train", "llama/tiny", *settings, "steps=3", "data.chat_template=plain")
    assert status == 2 and "data.chat_template" in said
