import collections
import itertools
import json
import math
import os
import re
import threading

import numpy as np
import pytest

from llm_jax.data.batches import separated
from llm_jax.data.batches.packing import pack
from llm_jax.data.config import DataConfig
from llm_jax.data.readers.corpus import find_files
from llm_jax.data.readers.tables import read_texts
from llm_jax.data.store.token_store import TokenStore
from llm_jax.errors import UserError
from llm_jax.objectives.base import Objective, RowSpec
from llm_jax.objectives.batches import check_tokenizer, open_batches
from llm_jax.tokenizers.vocabulary import train_tokenizer

EOS = 1
KINDS = [("span_corruption", True), ("causal_lm", False), ("text_to_text", True), ("text_to_text", False)]


def opened(objective, encoder_decoder=False, *, length=32, batch_size=8, seed=0, given=None, options=None, **data):
    return open_batches(
        DataConfig.parse({"tokenizer": "bytes"} | data),
        Objective.parse({"name": objective} | (options or {})),
        length=length,
        batch_size=batch_size,
        seed=seed,
        encoder_decoder=encoder_decoder,
        tokenizer=given,
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_text(ids):
    return "".join("$" if token == EOS else chr(token - 3) for token in ids)


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def segments(batch, name="segments"):
    for row, numbers in enumerate(batch[name]):
        for segment in range(1, numbers.max() + 1):
            yield row, numbers == segment


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Two files that serve as corpora and as tasks. Each row is told apart by its number."""
    folder = tmp_path_factory.mktemp("tables")
    return [
        write_rows(
            folder / f"{letter}.jsonl",
            [
                {"text": f"{letter}{n}." * (1 + n % 5), "input": letter * (1 + n % width) + str(n), "target": f"t{n}"}
                for n in range(count)
            ],
        )
        for letter, count, width in (("a", 400, 3), ("b", 100, 20))
    ]


@pytest.fixture
def numbers(tmp_path):
    """5,000 characters, of which no ten in a row occur twice."""
    path = tmp_path / "numbers.txt"
    path.write_text("".join(f"{n:04d} " for n in range(1000)))
    return path


@pytest.mark.parametrize(("objective", "encoder_decoder"), KINDS)
def test_a_batch_is_a_function_of_seed_and_step_on_any_hosts(tables, objective, encoder_decoder):
    mixture = [{"path": path} for path in tables]
    data, again, other = (opened(objective, encoder_decoder, train=mixture, seed=seed) for seed in (1, 1, 2))
    shapes = Objective.parse({"name": objective}).batch_shapes(RowSpec(32, encoder_decoder), batch_size=8)
    random = np.random.default_rng(0)
    for step in [0, 1_000_000, 10**12, *random.integers(0, 500, 8).tolist()]:
        batch = data.batch(step)
        assert {name: (array.shape, array.dtype) for name, array in batch.items()} == shapes
        edges = [0, *sorted(random.choice(range(1, 8), random.integers(0, 7), replace=False)), 8]
        hosts = [again.batch(step, slice(*rows)) for rows in itertools.pairwise(edges)]
        assert same(batch, {name: np.concatenate([host[name] for host in hosts]) for name in batch})
        assert not same(batch, other.batch(step))

    held_out = data.eval_batches(100)
    assert all(map(same, held_out, other.eval_batches(100)))
    assert {name: (array.shape, array.dtype) for name, array in held_out[-1].items()} == shapes
    assert same(data.eval_batches(100, slice(4, 8))[-1], {name: array[4:] for name, array in held_out[-1].items()})
    assert data.fingerprint == other.fingerprint
    assert data.sample_prompt() and ("<extra_id_0>" in data.sample_prompt()) == (objective == "span_corruption")


def test_prefetching_gives_the_same_batches_and_ends(numbers):
    data = opened("causal_lm", train=numbers)
    batches = data.batches(7, slice(2, 4))
    assert all(same(next(batches), data.batch(step, slice(2, 4))) for step in range(7, 15))
    batches.close()
    assert not any(thread.name.startswith("batches") for thread in threading.enumerate())


def test_an_epoch_predicts_each_token_once_and_the_tail_never(numbers):
    text, data = numbers.read_text(), opened("causal_lm", train=numbers, holdout=0.1, length=20, batch_size=4)

    def starts(steps):
        batches = [data.batch(step) for step in steps]
        assert all((batch["tokens"][:, 1:] == batch["targets"][:, :-1]).all() for batch in batches)
        return [text.index(as_text(row)) for batch in batches for row in batch["targets"]]

    first, later = starts(range(56)), starts(range(56, 560))
    assert sorted(first) == list(range(1, 4480, 20)) != first
    assert max(later) + 20 <= 4500
    assert len({start % 20 for start in later}) > 3  # Later epochs cut the text elsewhere.
    held_out = [batch["targets"][batch["weights"] > 0] for batch in data.eval_batches(100)]
    assert as_text(np.concatenate(held_out)) == text[4501:] + "$"
    (spread,) = data.eval_batches(1)
    assert [text.index(as_text(row)) for row in spread["tokens"]] == [4500, 4620, 4740, 4860]
    assert "4,500 tokens, 2 epochs" in dict(data.describe(112))["data"]


def test_the_next_seed_is_not_the_next_epoch(numbers):
    one, two = (opened("causal_lm", train=numbers, holdout=0.1, length=20, batch_size=224, seed=s) for s in (1, 2))
    orders = [[as_text(row) for row in batch["tokens"]] for batch in (one.batch(1), two.batch(0))]
    assert abs(np.corrcoef([[numbers.read_text().index(row) for row in order] for order in orders])[0, 1]) < 0.3


def test_documents_are_parted_by_eos_for_decoders_and_by_nothing_for_t5(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in ["ab", "", "c", "def"] * 20])
    causal = opened("causal_lm", train=path, eval=path, length=9, batch_size=1)
    assert [as_text(batch["tokens"][0]) for batch in causal.eval_batches(100)] == ["ab$c$def$"] * 20

    data = opened("span_corruption", True, train=path, eval=path, length=12, batch_size=1)
    batch, (first, *_) = data.eval_batches(1)[0], data.tokenizer.sentinel_ids
    assert as_text(batch["inputs"][0, :-2]) + as_text(batch["targets"][0, 1:]) == "abcdefabcdef$"
    assert batch["inputs"][0, -2:].tolist() == [first, EOS]
    assert batch["tokens"][0].tolist() == [0, first, *batch["targets"][0, 1:-1]]


@pytest.mark.parametrize("prefix", [(), (7,), (7, 8)])
def test_any_window_of_the_separated_stream(tables, tmp_path, command, monkeypatch, prefix):
    folders = [tmp_path / path.stem for path in tables]
    for path, folder in zip(tables, folders, strict=True):
        command("prepare", path, "--tokenizer", "bytes", "--out", folder)
    texts = [text for path in tables for text in read_texts(path)]
    stream = [token for text in texts for token in (*prefix, *(byte + 3 for byte in text.encode()), EOS)]
    monkeypatch.setattr(separated, "_BLOCK", 7)
    reader = separated.SeparatedStream(TokenStore(folders), prefix, EOS)
    for width, stride in ((1, 5), (2, 3), (30, 1), (3000, 101)):
        starts = np.arange(len(stream))[::-stride]
        windows = reader.windows(starts, np.minimum(width, len(stream) - starts), width)
        assert np.array_equal(windows, np.array(stream + [0] * width)[starts[:, None] + np.arange(width)])


def test_packing_places_each_example_once_within_the_room():
    random = np.random.default_rng(0)
    for _ in range(50):
        room = random.integers(20, 200, 2)
        sizes = random.integers(1, room // random.integers(1, 8) + 1, (300, 2))
        rows = list(pack(sizes.tolist(), tuple(room)))
        assert sorted(number for row in rows for number in row) == list(range(300))
        assert all((sizes[row].sum(0) <= room).all() for row in rows)
    sizes = [(size, 0) for size in random.integers(5, 60, 2000).tolist()]
    assert sum(size for size, _ in sizes) / (256 * len(list(pack(sizes, (256, 0))))) > 0.97


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("encoder_decoder", [True, False])
def test_rows_hold_whole_examples_and_only_targets_count(tables, encoder_decoder, packed):
    data = opened("text_to_text", encoder_decoder, train=tables[1], eval=tables[1], options={"pack": packed})
    rows = [json.loads(line) for line in tables[1].read_text().splitlines()]
    found = []
    for batch in data.eval_batches(100):
        assert (batch["segments"].max() > 1) <= packed
        assert not batch["weights"][batch["segments"] == 0].any()
        for row, part in segments(batch):
            tokens, targets, weights = (batch[name][row, part] for name in ("tokens", "targets", "weights"))
            assert batch["positions"][row, part].tolist() == list(range(part.sum()))
            assert (tokens[1:] == targets[:-1]).all()
            if encoder_decoder:
                assert tokens[0] == 0
                given = batch["inputs"][row, batch["input_segments"][row] == batch["segments"][row, part][0]]
            else:
                given = tokens[: int((weights == 0).sum()) + 1]
            if weights.any():
                found.append((as_text(given), as_text(targets[weights > 0])))
    form = ("{input}$", "{target}$") if encoder_decoder else ("{input}", " {target}$")
    assert sorted(found) == sorted(tuple(side.format(**row) for side in form) for row in rows)


def test_long_examples_are_cut_and_counted(tmp_path):
    long = write_rows(tmp_path / "a.jsonl", [{"input": "abcdefghijkl", "target": "uvwxyz"}] * 3)
    short = write_rows(tmp_path / "b.jsonl", [{"input": "a", "target": "b"}])
    t5 = dict(opened("text_to_text", True, train=long, eval=short, length=8, options={"target_length": 4}).describe(1))
    assert (t5["input"], t5["target"]) == ("abcdefg</s>", "uvw</s>")
    assert t5["cut"].startswith("3 of 4 examples")
    for length, shown in {15: ("efghijkl", " uvwxyz</s>"), 7: ("ijkl", " uvw")}.items():
        decoder = dict(opened("text_to_text", train=long, length=length).describe(1))
        assert (decoder["input"], decoder["target"]) == shown


@pytest.mark.parametrize(
    ("weights", "options", "share"),
    [((1, 3), {}, 0.25), (None, {}, 0.8), (None, {"mixture_temperature": 2}, 2 / 3), (None, {"mixture_cap": 50}, 0.5)],
)
def test_tasks_mix_by_examples_however_they_pack(tables, weights, options, share):
    train = [{"path": path, "weight": weights and weights[n]} for n, path in enumerate(tables)]
    batch = opened("text_to_text", True, train=train, batch_size=1500, **options).batch(3)
    letters = [as_text(batch["inputs"][row, part])[0] for row, part in segments(batch, "input_segments")]
    assert letters.count("a") / len(letters) == pytest.approx(share, abs=0.01)


def test_corpora_mix_by_weight(tables):
    data = opened("causal_lm", train=[{"path": tables[0], "weight": 1}, {"path": tables[1], "weight": 3}])
    assert [sum("a" in as_text(row) for row in data.batch(step)["tokens"]) for step in (0, 5, 10**6)] == [2, 2, 2]


def test_aligned_files_and_a_tokenizer_trained_on_examples(tmp_path):
    (tmp_path / "a.en").write_text("one\none\n")
    (tmp_path / "a.de").write_text("eins\neins\n")
    data = opened("text_to_text", True, train=[tmp_path / "a.en", tmp_path / "a.de"], tokenizer="chars")
    lines = dict(data.describe(1))
    assert (lines["input"], lines["target"], data.sample_prompt()) == ("one</s>", "eins</s>", "one")


def test_the_unigram_baseline_is_the_entropy_of_independent_letters(tmp_path):
    path = tmp_path / "letters.txt"
    path.write_text("".join(np.random.default_rng(0).choice(list("abc"), 100_000, p=[0.5, 0.25, 0.25])))
    loss = opened("causal_lm", train=path, holdout=0.2, length=512).unigram_loss(100)
    assert loss == pytest.approx(1.5 * math.log(2), abs=0.01)


@pytest.mark.parametrize(("objective", "encoder_decoder"), KINDS[:2])
def test_a_small_corpus_is_refused_with_the_nearest_choices_that_work(numbers, objective, encoder_decoder):
    def attempt(length=256, batch_size=64):
        return opened(objective, encoder_decoder, train=numbers, length=length, batch_size=batch_size)

    with pytest.raises(UserError, match=r"too small.*numbers.txt has 5,000 tokens") as refusal:
        attempt()
    choices = re.findall(r"set (\w+)=(\d+)", str(refusal.value))
    assert [key for key, _ in choices] == ["batch_size", "length"]
    for key, value in choices:
        attempt(**{key: int(value)}).batch(0)
        with pytest.raises(UserError, match="too small"):
            attempt(**{key: int(value) + 1})


@pytest.mark.parametrize(("objective", "encoder_decoder"), KINDS[:2])
@pytest.mark.parametrize("text", ["", "hi"])
def test_next_to_no_text_is_refused(tmp_path, objective, encoder_decoder, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=r"too small.*Give more text\.$"):
        opened(objective, encoder_decoder, train=tmp_path / "a.txt")


@pytest.mark.parametrize("padding", [0, 1 << 20], ids=["here", "in a child"])
def test_the_cache_is_reused_until_the_file_changes(numbers, tmp_path, capfd, padding):
    numbers.write_text(numbers.read_text() + "a b " * (padding // 4))
    first = opened("causal_lm", train=numbers, tokenizer="chars")
    assert "Tokenising" in capfd.readouterr().err
    assert opened("causal_lm", train=numbers, tokenizer="chars").fingerprint == first.fingerprint
    assert opened("causal_lm", train=numbers, given=first.tokenizer).fingerprint == first.fingerprint
    assert not capfd.readouterr().err

    before = numbers.stat()
    numbers.write_text(numbers.read_text().replace("0007", "7000"))
    os.utime(numbers, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened("causal_lm", train=numbers, given=first.tokenizer).fingerprint != first.fingerprint
    numbers.write_bytes(numbers.read_bytes() + b"\xff")
    with pytest.raises(UserError, match=r"numbers.txt is not UTF-8"):
        opened("causal_lm", train=numbers, given=first.tokenizer)


def test_a_damaged_cache_is_made_again(numbers, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    batch = opened("causal_lm", train=numbers).batch(0)
    for pattern in ("prepared/*/*.tokens", "tokenizers/*/tokenizer/tokenizer.json"):
        (path,) = tmp_path.glob(f"cache/llm_jax/{pattern}")
        path.write_bytes(bytes(path.stat().st_size))
    assert same(opened("causal_lm", train=numbers).batch(0), batch)
    assert "fails its checksum" in capsys.readouterr().err


def test_prepared_data_brings_its_tokenizer_and_equals_the_raw_file(numbers, tmp_path, command):
    out = tmp_path / "out"
    command("prepare", numbers, "--tokenizer", "bpe:300", "--out", out)
    raw = opened("span_corruption", True, train=numbers, tokenizer="bpe:300")
    for options in ({"tokenizer": None}, {"tokenizer": "BPE:300"}, {"tokenizer": str(out)}, {"given": raw.tokenizer}):
        data = opened("span_corruption", True, train=out, **options)
        assert data.fingerprint == raw.fingerprint and same(data.batch(9), raw.batch(9))
    other = train_tokenizer("bytes", [])
    for options in ({"tokenizer": "bytes"}, {"given": other}):
        with pytest.raises(UserError, match="another tokenizer"):
            opened("causal_lm", train=out, **options)
    check_tokenizer(DataConfig(tokenizer=str(out)), raw.tokenizer)
    for name in (str(out), "bpe:300"):
        with pytest.raises(UserError, match="init_from brings its own"):
            check_tokenizer(DataConfig(tokenizer=name), other)


def test_sentinels_are_added_as_needed_but_never_to_a_given_tokenizer(numbers):
    data = opened("span_corruption", True, train=numbers, length=2048, batch_size=1)
    assert len(data.tokenizer.sentinel_ids) == 114
    with pytest.raises(UserError, match=r"114 spans.* 100 sentinels"):
        given = train_tokenizer("bytes", []).for_encoder_decoder()
        opened("span_corruption", True, train=numbers, length=2048, batch_size=1, given=given)


def test_unknown_tokens_are_reported_and_escapes_are_spelt_out(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("a\x1b☃b" * 500)
    lines = dict(
        opened("causal_lm", train=tmp_path / "a.txt", given=train_tokenizer("chars", [["ab\x1b"]])).describe(1)
    )
    assert "25.00%" in lines["tokenizer"] and "25% of the tokens are unknown" in capsys.readouterr().err
    assert "a\\x1b<unk>b" in lines["example"]


@pytest.mark.parametrize(
    ("objective", "encoder_decoder", "data", "message"),
    [
        ("causal_lm", True, {}, "objective.name=span_corruption"),
        ("causal_lm", False, {"task": "sst2"}, "objective.name=text_to_text"),
        ("text_to_text", False, {}, "Set data.train"),
        ("causal_lm", False, {"train": "python_docs"}, "Did you mean python-docs"),
        ("causal_lm", False, {"train": []}, "train: should be a path"),
        ("causal_lm", False, {"train": [{"path": "a", "weight": 1}, "b"]}, "every source"),
        ("causal_lm", False, {"train": [{"path": "a", "weight": 0}]}, "weight: should be greater than 0"),
        ("causal_lm", False, {"train": [{"path": "a", "weight": 1}], "mixture_cap": 5}, "mix by size"),
        ("causal_lm", False, {"train": [{"paht": "a"}]}, "Did you mean 'path'"),
        ("causal_lm", False, {"holdout": 1}, "holdout: should be less than 1"),
        ("causal_lm", False, {"holdout": 0.1, "eval": "a"}, "takes the place"),
    ],
)
def test_refusals(objective, encoder_decoder, data, message):
    with pytest.raises(UserError, match=message):
        opened(objective, encoder_decoder, **data)


def test_settings_survive_being_stored():
    data = DataConfig.parse({"train": [{"path": ["a.en", "a.de"], "task": "t"}, "b"], "eval": ["c", "d"]})
    assert [source.path for source in (*data.train, *data.eval)] == [("a.en", "a.de"), ("b",), ("c", "d")]
    assert DataConfig.parse(data.model_dump(mode="json")) == data


def test_the_default_corpus_has_a_tail_like_the_rest():
    texts = list(read_texts(find_files(["python-docs"])[0]))
    assert 1.2e6 < sum(map(len, texts)) < 4e6
    assert len(set(texts)) == len(texts)
    cut = len(texts) * 19 // 20
    head, tail = (collections.Counter(" ".join(part).split()) for part in (texts[:cut], texts[cut:]))
    for word, count in head.most_common(4):
        assert tail[word] / tail.total() == pytest.approx(count / head.total(), rel=0.25)
