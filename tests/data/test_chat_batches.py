"""What training sees of conversations. With a byte for each token, the right rows can be spelled out."""

import itertools
import json

import pytest

import llm_jax
from llm_jax.errors import UserError

TALK = [("system", "S"), ("user", "a"), ("assistant", "b c"), ("user", "d"), ("assistant", "e")]
FIRST = "System:\nS\n\nUser:\na\n\nAssistant:\n"
SECOND = "\n\nUser:\nd\n\nAssistant:\n"
SHORT = [("user", "x"), ("assistant", "y")]


def row(turns):
    return {"messages": [dict(zip(("role", "content", "weight"), turn, strict=False)) for turn in turns]}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def open_data(rows, *overrides, recipe="llama/tiny"):
        for name in ("a.jsonl", "b.jsonl"):
            (tmp_path / name).write_text("".join(json.dumps(each) + "\n" for each in rows))
        usual = ("data.train=a.jsonl", "data.eval=b.jsonl", "data.task=chat", "objective.name=text_to_text")
        return llm_jax.open_data(recipe, *usual, "data.tokenizer=bytes", "batch_size=8", "length=128", *overrides)

    return open_data


def spelled(data, ids):
    """With ¶ for the token EOS, which its text </s> is not."""
    runs = itertools.groupby(ids, lambda token: token == data.tokenizer.eos_id)
    return "".join("¶" * len(list(run)) if is_eos else data.tokenizer.decode(list(run)) for is_eos, run in runs)


def examples(data):
    """The distinct ones of a batch. What is learned stands in «», and | ends an encoder's input or a prefix."""
    batch = data.batch(1)
    found = set()
    for number, segments in enumerate(batch["segments"]):
        for segment in set(segments) - {0}:
            part = {name: array[number][segments == segment] for name, array in batch.items() if "input" not in name}
            assert part["positions"].tolist() == list(range(len(part["tokens"])))
            assert part["tokens"][1:].tolist() == part["targets"][:-1].tolist()
            if "inputs" in batch:
                text = spelled(data, batch["inputs"][number][batch["input_segments"][number] == segment]) + "|"
            else:
                text = spelled(data, part["tokens"][:1])
            for weight, run in itertools.groupby(zip(part["weights"], part["targets"], strict=True), lambda p: p[0]):
                words = spelled(data, [token for _, token in run])
                text += f"«{words}»" if weight else words
            if "in_prefix" in part:
                end = part["in_prefix"].sum()
                text = f"{text[:end]}|{text[end:]}"
            found.add(text)
    return found


def test_every_answer_is_learned_with_its_closing_token_and_conversations_are_packed(opened):
    data = opened([row(TALK), row(SHORT)])
    assert examples(data) == {f"{FIRST}«b c¶»{SECOND}«e¶»\n\n", "User:\nx\n\nAssistant:\n«y¶»\n\n"}
    assert data.batch(1)["segments"].max() == 2


def test_an_answer_of_weight_0_is_read_and_not_learned(opened):
    rows = [row([*TALK[:2], (*TALK[2], 0), *TALK[3:]])]
    assert examples(opened(rows)) == {f"{FIRST}b c¶{SECOND}«e¶»\n\n"}
    assert examples(opened(rows, recipe="t5/tiny")) == {f"{FIRST}b c{SECOND}¶|«e¶»"}


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (58, f"{FIRST}«b c¶»{SECOND}«e¶»"),
        (57, f"{FIRST}«b c¶»"),
        (34, f"{FIRST}«b c¶»"),
        (33, f"{FIRST}«b c»"),
        (31, f"{FIRST}«b»"),
    ],
)
def test_a_cut_keeps_whole_turns_where_it_can(opened, length, expected):
    assert examples(opened([row(TALK)], f"length={length}")) == {expected}


def test_the_run_says_how_many_were_cut_and_left_out(opened):
    data = opened([row(TALK), row(SHORT), row([("user", "x"), ("assistant", "y" * 40)])], "length=30")
    assert examples(data) == {"User:\nx\n\nAssistant:\n«y¶»\n\n", "User:\nx\n\nAssistant:\n«yyyyyyyyyyy»"}
    assert dict(data._data.describe(1))["cut"].startswith("4 of 6 examples are cut by the length; 2 of them")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), {f"{FIRST}¶|«b c¶»", f"{FIRST}b c{SECOND}¶|«e¶»"}),
        (("length=40",), {f"{FIRST}¶|«b c¶»", "System:\nS\n\nUser:\nd\n\nAssistant:\n¶|«e¶»"}),
        (("length=19", "objective.target_length=2"), {"System:\nS\n\nUser:\na¶|«b »", "System:\nS\n\nUser:\nd¶|«e¶»"}),
    ],
)
def test_an_encoder_reads_the_history_of_each_answer(opened, overrides, expected):
    assert examples(opened([row(TALK)], *overrides, recipe="t5/tiny")) == expected


@pytest.mark.parametrize(
    ("length", "second"), [(128, f"{FIRST}b c¶{SECOND}|«e¶»"), (40, "System:\nS\n\nUser:\nd\n\nAssistant:\n|«e¶»")]
)
def test_a_prefix_lm_has_the_history_of_each_answer_as_its_prefix(opened, length, second):
    assert examples(opened([row(TALK)], "model.prefix_lm=true", f"length={length}")) == {f"{FIRST}|«b c¶»", second}


def test_chat_mixes_with_another_task(opened, tmp_path):
    (tmp_path / "c.csv").write_text("input,target\nq,r\n")
    train = "data.train=[{path: a.jsonl, task: chat}, {path: c.csv}]"
    data = opened([row(SHORT)], train, "data.eval=[{path: b.jsonl, task: chat}]", "data.task=null")
    assert examples(data) == {"User:\nx\n\nAssistant:\n«y¶»\n\n", "q« r¶»"}


def test_turns_that_the_template_rejects_are_refused_with_their_line(opened, tmp_path):
    (tmp_path / "strict.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
        "{{ m.role + ':' + m.content + eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert examples(opened([row(SHORT)], "data.chat_template=strict.jinja")) == {"user:x¶assistant:«y¶»"}
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: .*No system turn"):
        opened([row(SHORT), row(SHORT), row(TALK)], "data.chat_template=strict.jinja")


def test_a_template_gets_an_answers_reasoning(opened, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role + ':' + m.reasoning_content | default('') + m.content + eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    thoughtful = row(SHORT)
    thoughtful["messages"][1]["reasoning_content"] = "Hm. "
    assert examples(opened([thoughtful], "data.chat_template=t.jinja")) == {"user:x¶assistant:«Hm. y¶»"}


def test_conversations_under_another_task_are_refused_with_the_right_one(opened):
    with pytest.raises(UserError, match="For conversations, the task is chat"):
        opened([row(SHORT)], "data.task=null")


@pytest.mark.parametrize(("key", "token"), [("", "</s>"), ("special_tokens: everywhere", "¶")])
def test_a_message_spells_special_tokens_only_if_the_task_asks(opened, tmp_path, key, token):
    (tmp_path / "t.yaml").write_text(f"kind: chat\n{key}")
    data = opened([row([("user", "x</s>"), ("assistant", "</s>y")])], "data.task=t.yaml")
    assert examples(data) == {f"User:\nx{token}\n\nAssistant:\n«{token}y¶»\n\n"}


@pytest.mark.parametrize(
    ("key", "recipe", "expected"),
    [
        ("template", "llama/tiny", "a</s>¶A:« b</s>¶»"),
        ("everywhere", "llama/tiny", "a¶¶A:« b¶¶»"),
        ("nowhere", "llama/tiny", "a</s></s>A:« b</s></s>¶»"),
        ("template", "t5/tiny", "a</s>¶A:¶|«b</s>¶»"),
    ],
)
def test_a_tasks_template_spells_special_tokens_and_its_cells_do_not(opened, tmp_path, key, recipe, expected):
    (tmp_path / "t.yaml").write_text(f'input: "{{q}}</s>A:"\ntarget: "{{a}}</s>"\nspecial_tokens: {key}')
    assert examples(opened([{"q": "a</s>", "a": "b</s>"}], "data.task=t.yaml", recipe=recipe)) == {expected}


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_run_keeps_its_templates_special_tokens_as_text(opened, tmp_path, monkeypatch, version):
    monkeypatch.setattr("llm_jax.training.recipes.recipe_data.READER_VERSION", version)
    (tmp_path / "t.yaml").write_text('input: "{q}</s>"\ntarget: "{a}"')
    assert examples(opened([{"q": "a", "a": "b"}], "data.task=t.yaml")) == {"a</s>« b¶»"}
