"""Conversations as people save them."""

import csv
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from llm_jax.data.readers.kinds import load_kind
from llm_jax.errors import UserError

SYSTEM = ("system", "Be brief.")
QUESTION = ("user", '  Say "<b>hi</b>",\r\n\t{please} ')
ANSWER = ("assistant", "\n<b>hi</b> [1]\n")
EXCHANGE = [QUESTION, ANSWER]
TWO_EXCHANGES = [("user", "1"), ("assistant", "007"), *EXCHANGE]


def listed(turns, role="role", content="content", **spellings):
    return [{role: spellings.get(who, who), content: text} for who, text in turns]


def in_parts(turns):
    return [
        {"role": who, "content": [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]}
        for who, text in turns
    ]


LAYOUTS = {
    "messages": ({"id": "a", "messages": listed([SYSTEM, *TWO_EXCHANGES])}, [SYSTEM, *TWO_EXCHANGES]),
    "sharegpt": (
        {"conversations": listed(TWO_EXCHANGES, "from", "value", user="human", assistant="gpt"), "system": SYSTEM[1]},
        [SYSTEM, *TWO_EXCHANGES],
    ),
    "letter case": ({"Messages ": listed(EXCHANGE, "Role", "CONTENT", user=" User", assistant="Model")}, EXCHANGE),
    "parts": ({"conversation": in_parts(EXCHANGE)}, EXCHANGE),
    "object of lists": ({"messages": {"role": ["user", "assistant"], "content": [QUESTION[1], ANSWER[1]]}}, EXCHANGE),
    "nulls and extras": (
        {"messages": [turn | {"tool_calls": None, "name": "Al"} for turn in listed(EXCHANGE)], "system": None},
        EXCHANGE,
    ),
    "a list before a prompt": ({"prompt": "unused", "messages": listed(EXCHANGE), "tools": ""}, EXCHANGE),
    "alpaca": ({"instruction": "Do.", "input": " it", "output": ANSWER[1]}, [("user", "Do.\n\n it"), ANSWER]),
    "alpaca with no input": ({"instruction": QUESTION[1], "input": "", "output": ANSWER[1]}, EXCHANGE),
    "dolly": ({"instruction": "Do.", "context": "it", "response": ANSWER[1]}, [("user", "Do.\n\nit"), ANSWER]),
    "history": ({"instruction": QUESTION[1], "output": ANSWER[1], "history": [["1", "007"]]}, TWO_EXCHANGES),
    "completion": ({"prompt": QUESTION[1], "completion": ANSWER[1], "system_prompt": SYSTEM[1]}, [SYSTEM, *EXCHANGE]),
    "completion as lists": ({"prompt": listed(TWO_EXCHANGES[:3]), "completion": listed([ANSWER])}, TWO_EXCHANGES),
    "a list and a text": ({"prompt": listed([SYSTEM, QUESTION]), "completion": ANSWER[1]}, [SYSTEM, *EXCHANGE]),
}


def save(rows, path, spell=json.dumps):
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2), encoding="utf-8-sig", newline="\r\n")
    elif path.suffix in (".parquet", ".arrow"):
        table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
        (pyarrow.parquet.write_table if path.suffix == ".parquet" else pyarrow.feather.write_feather)(table, path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            for row in rows:
                writer.writerow({key: spell(v) if isinstance(v, list | dict) else v for key, v in row.items()})
    return path


def read(path, task="chat"):
    chat = load_kind(str(task))
    return [[message[:2] for message in chat.task.conversation(row)] for row in chat.read_rows([path])]


@pytest.mark.parametrize(("row", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_reads_the_same_in_every_format(tmp_path, row, expected):
    for suffix in ("jsonl", "json", "parquet", "arrow", "csv", "tsv"):
        assert read(save([row, row], tmp_path / f"a.{suffix}")) == [expected, expected], suffix
    assert read(save([row], tmp_path / "pandas.csv", spell=repr)) == [expected]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_one_file_may_join_several_layouts(tmp_path, suffix):
    rows, expected = zip(*(LAYOUTS[name] for name in ("messages", "sharegpt", "alpaca", "completion")), strict=True)
    assert read(save(rows, tmp_path / f"a.{suffix}")) == list(expected)


def test_a_prompt_that_looks_like_a_list_stays_text(tmp_path):
    spelled = json.dumps(listed(EXCHANGE))
    assert read(save([{"prompt": spelled, "completion": "[1]"}], tmp_path / "a.jsonl"))[0][0] == ("user", spelled)
    rows = [{"prompt": '[{"a": 1}]', "completion": "[]"}]
    assert read(save(rows, tmp_path / "a.csv")) == [[("user", '[{"a": 1}]'), ("assistant", "[]")]]


def test_a_task_file_names_other_columns_and_a_system_turn(tmp_path):
    task = tmp_path / "t.yaml"
    rows = [{"q": "a", "a": "b", "tone": "kind", "chosen": listed([SYSTEM, *EXCHANGE])}]
    path = save(rows, tmp_path / "a.parquet")
    task.write_text('kind: chat\ninput: "Q: {q}"\ntarget: "{a}"\nsystem: "Be {tone}."')
    assert read(path, task) == [[("system", "Be kind."), ("user", "Q: a"), ("assistant", "b")]]
    task.write_text("kind: Chat\nmessages: chosen\nsystem: Unused.")
    assert read(path, task) == [[SYSTEM, *EXCHANGE]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: caht", "Did you mean 'chat'"),
        ('kind: chat\ninput: "{a}"', "`input` and `target` together"),
        ('kind: chat\nmessages: m\ninput: "{a}"\ntarget: "{b}"', "not both"),
        ("kind: chat\ninput: a\ntarget: b", "names no column"),
        ("kind: chat\nsystem: a {} b", "name no column"),
        ("kind: chat\nlabels: {0: a}", "Unknown key 'labels'"),
    ],
)
def test_a_faulty_task_file_is_refused(tmp_path, text, message):
    (tmp_path / "t.yaml").write_text(text)
    with pytest.raises(UserError, match=f"t.yaml: .*{message}"):
        load_kind(str(tmp_path / "t.yaml"))


def answered(**keys):
    return {"messages": [*listed([QUESTION]), {"role": "assistant", "content": "a"} | keys]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (answered(role="asistant"), "message 2: Unknown role 'asistant'. Did you mean 'assistant'"),
        (answered(role="narrator"), "message 2: Unknown role 'narrator'"),
        (answered(role=None), "message 2 has no 'role'"),
        (answered(content=None), "message 2 has no 'content'"),
        (answered(content={"a": "b"}), "'content' should be text"),
        (answered(content="\ud83d"), "'content' holds half of a character"),
        (answered(content=[{"type": "image_url", "image_url": "a.png"}]), "message 2 has a part that is not text"),
        (answered(role="tool"), "message 2 is a tool's"),
        (answered(content=None, tool_calls=[{"id": "1"}]), "message 2 is a tool's"),
        (answered() | {"tools": [{"name": "f"}]}, "the row has 'tools'"),
        (answered(weight=0.5), "message 2 has the weight '0.5'"),
        (answered(weight=0), "every assistant turn has the weight 0"),
        ({"messages": listed([SYSTEM, QUESTION])}, "the conversation has no assistant turn"),
        ({"messages": []}, "the conversation has no assistant turn"),
        ({"instruction": "a", "output": None}, "the conversation has no assistant turn"),
        ({"messages": ["a", "b"]}, "'messages' should be a list such as"),
        ({"messages": "[{'role': 'user'}\n {'role': 'assistant'}]"}, "'messages' should be a list such as"),
        ({"messages": listed([SYSTEM, *EXCHANGE]), "system": "b"}, "the column 'system' and the first message"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "'history' should be a list of"),
        ({"role": "user", "content": "a"}, "the row is a single message"),
        ({"question": "a", "answer": "b"}, "there is no column 'messages'.* found are: 'question', 'answer'"),
    ],
)
def test_a_faulty_row_is_refused_with_its_file_and_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {message}"):
        read(save([answered(), row], tmp_path / "a.jsonl"))


def test_rows_on_one_line_are_counted(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([answered(), answered(), answered(role="user")]))
    with pytest.raises(UserError, match=r"a\.json, line 1, row 3: "):
        read(tmp_path / "a.json")


def test_rows_are_read_as_they_are_needed(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(answered()) + "\nnot JSON\n")
    assert next(load_kind("chat").read_rows([tmp_path / "a.jsonl"])).number == 1
