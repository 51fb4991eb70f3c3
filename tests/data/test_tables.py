import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_jax.data.readers import text_files
from llm_jax.data.readers.formats import json_rows
from llm_jax.data.readers.tables import is_table, read_rows, read_texts
from llm_jax.errors import UserError

ROWS = [("a joy, truly; café", "1"), ("NA", "007"), ('the "best"\nof two lines', "1.0")]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def separated(separator, rows=ROWS, end="\n", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=end, **options).writerows([("text", "label"), *rows])
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=2)
    return out.getvalue()


CSV, TSV = separated(","), separated("\t")
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


@pytest.fixture
def read(tmp_path):
    def cells(name, content, columns=("text", "label")):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [tuple(text for column in columns for text in row.texts(column)) for row in read_rows(path, columns)]

    return cells


FORMS = {
    "clean.csv": CSV,
    "clean.tsv": TSV,
    "clean.jsonl": JSONL,
    "array.json": json.dumps(OBJECTS),
    "indented array.json": json.dumps(OBJECTS, indent=2),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(OBJECTS),
    "clean.parquet": parquet(OBJECTS),
    "UPPER.CSV": CSV,
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.tsv.gz": gzip.compress(TSV.encode()),
    "c4.json.gz": gzip.compress(JSONL.encode()),
    "a.parquet.gz": gzip.compress(parquet(OBJECTS)),
    "unpacked by a browser.jsonl.gz": JSONL,
    "bom.csv": "\ufeff" + CSV,
    "bom.jsonl": "\ufeff" + JSONL,
    "bom.json": "\ufeff" + json.dumps(OBJECTS),
    "crlf.csv": separated(",", end="\r\n"),
    "crlf.tsv": separated("\t", end="\r\n"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.csv": separated(",", end="\r"),
    "cr twice.csv": separated(",", end="\r\r\n"),
    "part-0.gz": gzip.compress(JSONL.encode()),
    "array.txt": json.dumps(OBJECTS, indent=2),
    "part-00000": parquet(OBJECTS),
    "no last newline.csv": CSV.rstrip(),
    "no last newline.jsonl": JSONL.rstrip(),
    "semicolons.csv": separated(";"),
    "excel hint.csv": "sep=;\n" + separated(";"),
    "tabs.csv": TSV,
    "commas.tsv": CSV,
    "all quoted.csv": separated(",", quoting=csv.QUOTE_ALL),
    "all quoted.tsv": separated("\t", quoting=csv.QUOTE_ALL),
    "empty rows.csv": "\n" + CSV.replace("NA", "\n,\n  \nNA") + ",,\n\n",
    "empty rows.tsv": "\n" + TSV.replace("NA", "\n\t\nNA") + "\n",
    "empty rows.jsonl": "\n" + JSONL.replace("}\n", "}\n\n{}\n"),
    "title.csv": "Reviews\n\n" + CSV,
    "title with a comma.csv": "Reviews, March\n" + CSV,
    "title with a column's name.csv": "Text\n" + CSV,
    "padded title.tsv": 'The "Reviews\t\n\t\n' + TSV,
    "header case.csv": CSV.replace("text,label", " Text , LABEL"),
    "spaces.csv": separated("|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "key case.jsonl": JSONL.replace('"text"', '"Text "'),
    "key case.parquet": parquet([{" Text": text, "LABEL": label} for text, label in ROWS]),
    "last separator.csv": separated(",", [(*row, "") for row in ROWS]).replace("label", "label,"),
    "two files joined.csv": separated(",", ROWS[:1]) + separated(",", ROWS[1:]),
    "joined with a bom.csv": separated(",", ROWS[:1]) + "\ufeff" + separated(",", ROWS[1:], quoting=csv.QUOTE_ALL),
    "joined in another order.csv": separated(",", ROWS[:1]) + 'Label,text\n007,NA\n1.0,"the ""best""\nof two lines"',
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_result(read, name):
    assert read(name, FORMS[name]) == ROWS


@pytest.mark.parametrize(
    "texts",
    [
        ['"Fins" are for heat.', '"Whole," he said, "cell."', '"Whole."'],
        ['"It opens here', "and a row between", 'closes here."'],  # Read as quoting, these would be one row.
        ['a 5" disk'],
    ],
)
def test_bare_quotation_marks_in_a_tsv_are_text(read, texts):
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == [(text, "1") for text in texts]


def test_quotation_marks_that_could_be_either_get_a_warning(read, capsys):
    assert read("a.tsv", 'text\tlabel\nplain\t0\n"well, fine"\t1\n') == [("plain", "0"), ("well, fine", "1")]
    assert "a.tsv, line 3: quotation marks" in capsys.readouterr().err


def test_a_passed_over_title_is_reported(read, capsys):
    read("a.csv", "Reviews\n" + CSV)
    assert "line 2" in (message := capsys.readouterr().err)
    assert "Reviews" in message


def test_json_and_parquet_values_are_not_retyped(read):
    lines = '{"text": 1.0, "label": 1e3}\n{"text": true, "label": 12345678901234567890123}'
    assert read("a.jsonl", lines) == [("1.0", "1e3"), ("true", "12345678901234567890123")]
    assert read("a.parquet", parquet([{"text": 1.0, "label": 7}])) == [("1.0", "7")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_cells(read, name):
    row = {"pair": {"en": "yes"}, "answers": {"text": ["a", "b"]}, "list": [{"text": "c"}, {"text": "d"}]}
    content = json.dumps(row) if name == "a.jsonl" else parquet([row])
    assert read(name, content, ["Pair.EN", "answers.text", "answers.text.1", "list.text"]) == [
        ("yes", "a", "b", "b", "c", "d")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,stars\nfine,3\n", r"a.csv, line 1: there is no column .*found are: 'review', 'stars'"),
        ("a.csv", "text;stars\nfine;3\n", "no column 'label'. The columns found are: 'text', 'stars'"),
        ("a.jsonl", JSONL + '{"text": "a", "b": {"c": 1}}', "line 4: there is no column 'label'.*'text', 'b.c'"),
        ("a.parquet", parquet([{"text": "a", "stars": 1}]), "row 1: there is no column 'label'.*'text', 'stars'"),
        ("a.csv", "id,type,body\n1,text,Hi\n2,link,Go\n", "line 1: .*'type', 'body'. If the header is line 2"),
        ("a.csv", "text,label,Text\na,1,b\n", "line 1: two columns are named 'text'"),
        ("a.csv", CSV + "one, two,1\n", "line 6: the row has 3 cell"),
        ("a.csv", "text,label,\none, two,1\n", "line 2: the row has 3 cell"),
        ("a.csv", CSV + "short\n", "line 6: the row has 1 cell"),
        ("a.csv", 'text,label\na,1\n"open,1\nb,0\n', "line 3: a cell opens with a quotation mark"),
        ("a.tsv", 'text\tlabel\n"Bare" mark\t1\nb\t0\nshort\n', "line 4: the row has 1 cell"),
        ("a.tsv", TSV + "short\n", "line 6: the row has 1 cell"),
        ("a.csv", CSV.encode("cp1252"), "a.csv is not UTF-8"),
        ("a.tsv", TSV.encode("utf-16"), "a.tsv is not UTF-8"),
        ("a.csv", "text,label\na,1\n".encode("utf-16-le"), "a.csv is not UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16-le"), "a.jsonl is not UTF-8"),
        ("a.jsonl", JSONL + '{"text": "cut\n' + JSONL, "line 4: this row is not valid JSON"),
        ("a.jsonl", JSONL + '{"text": "cut', "line 4: this row is not valid JSON"),
        ("a.json", json.dumps(OBJECTS)[:-1], "never closed"),
        ("a.json", json.dumps([*OBJECTS, {"text": None}]), "line 1, row 4: 'text' has no value"),
        ("a.json", '[\n"only text"]', "line 2: a row should be like"),
        ("a.jsonl", '{"text": null, "label": 1}', "line 1: 'text' has no value"),
        ("a.jsonl", '{"text": {"a": 1}, "label": 1}', "line 1: 'text' should be text"),
        ("a.jsonl", r'{"text": "\ud83d", "label": 1}', "line 1: 'text' holds half of a character"),
        ("a.jsonl", '{"text": ' + "[" * 200_000, "nested too deeply"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "damaged gzip"),
        ("a.parquet", parquet(OBJECTS)[:-20], "not a whole Parquet file"),
        ("a.xlsx", b"PK", "not a table"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_refusals_name_the_file_the_row_and_the_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize("indent", [None, 1])
def test_json_rows_may_straddle_what_is_read_at_once(tmp_path, indent):
    texts = [f"é{number}\n" * (number * 977 % 9000) for number in range(100)] + ["long " * 700_000, "last"]
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"text": text, "n": -1.5e3, "ok": True} for text in texts], indent=indent))
    assert list(read_texts(path)) == texts
    assert [row.number for row in read_rows(path, ["text"])] == [2 + 5 * n if indent else 1 + n for n in range(102)]


def test_json_may_be_read_up_to_any_character(tmp_path, monkeypatch):
    path = tmp_path / "a.json"
    path.write_text(
        r'[{"a": -Infinity, "b": [false, -1.5e+30], "c": "\ud83d\ude00 \" is a rather long text"},  {"d": 1}]'
    )
    cells = [{"a": None, "b": [False, "-1.5e+30"], "c": '😀 " is a rather long text'}, {"d": "1"}]
    for size in range(1, path.stat().st_size):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert [row.cells for row in read_rows(path, [])] == cells


def test_a_fault_in_an_array_of_one_long_line_is_not_taken_for_a_long_row(read, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", 100)
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UserError, match=r"line 1, row 2: this row is not valid JSON. Expecting ':'"):
        read("a.json", json.dumps(OBJECTS * 100).replace('"text": "NA"', '"text" "NA"'))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text('a"\n\t,; ', max_size=6).map(lambda text: text + "z")] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(separated(separator, rows))
    assert [tuple(row.cells.values()) for row in read_rows(path, ["text", "label"])] == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\n" + "a" * 5000),
        ("a.csv", 'text,label\n"' + "a\n" * 5000),
        ("a.parquet", parquet([{"text": "a" * 5000, "label": "1"}])),
    ],
    ids=["one line", "open quotation mark", "parquet"],
)
def test_a_row_past_the_limit_is_refused(read, monkeypatch, name, content):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UserError, match="longer than the limit of 1,000"):
        read(name, content)


def test_plain_text_is_not_a_table(tmp_path):
    assert [is_table(tmp_path / name) for name in ("a.txt", "a.en.gz", "a.JSONL.GZ")] == [False, False, True]
