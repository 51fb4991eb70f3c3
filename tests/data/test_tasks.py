import json

import pytest

from llm_jax.data.readers.tasks import Example, encode_pairs, for_decoder, load_task, read_examples, shipped_tasks
from llm_jax.errors import UserError


@pytest.fixture
def write(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    return save


SST2 = ("sst2 sentence: a joy .", "positive")
MRPC = ('mrpc sentence1: "Yes," he said. sentence2: He agreed.', "equivalent")
RTE = ("rte sentence1: It rains. sentence2: It is dry.", "not_entailment")
STSB = ("stsb sentence1: A cat. sentence2: A dog.", "3.8")
WMT = ("translate English to German: Good day.", "Guten Tag.")
LAMBADA = ("She said:\nwatch the", "signs")
HELLASWAG = {
    "activity_label": "Home",
    "ctx_a": "[header] How to cook [title] Boil WATER. [step] Wait.",
    "ctx_b": "the COOK",
    "endings": ["sings. [title] Stop", " [substeps] stirs  it."],
    "label": "1",
}
NLI = {"premise": "It rains.", "hypothesis": "It is dry."}
PAIR = "index\tsentence1\tsentence2\t{}\n0\tIt rains.\tIt is dry.\t{}\n"
AS_NLI = "hypothesis: It is dry. premise: It rains."
COLA = ('cola sentence: "Go," me said.', "unacceptable")
QQP = ("qqp question1: Why? question2: How?", "not_duplicate")
QNLI = ('qnli question: Who said "no"? sentence: "No," said Al.', "not_entailment")
WIC = {"word": "bank", "sentence1": "A bank.", "sentence2": "To bank.", "start1": 2}
COPA = {"premise": "It fell.", "choice1": "It rose.", "choice2": "It broke.", "question": "effect", "label": 1}
WNLI = {"sentence1": "The cat saw the rat. It ran.", "sentence2": "The rat ran.", "label": 1}
SPANS = {"span1_text": "The rat", "span1_index": 3, "span2_text": "it", "span2_index": 6}
WSC = {"text": "The cat saw the rat and it ran."}
WSC_MARKED = ("wsc text: The cat saw * the rat * and # it # ran.", "False")
MULTIRC = {"paragraph": "<b>1: </b>Al ran.<br>Bo sat.", "question": "Who ran?", "answer": "Al", "label": 1}
RECORD = {"passage": "Bo met Al", "query": "@placeholder ran.", "entities": ["Bo", "Al"], "answers": ["Bo"]}
SHIPPED = [
    ("cola", 'gj04\t0\t*\t"Go," me said.\n', COLA),
    ("cola", 'label\tsentence\n0\t"Go," me said.\n', COLA),
    ("cola", {"sentence": '"Go," me said.', "label": 0, "idx": 0}, COLA),
    ("qqp", "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n1\t2\t3\tWhy?\tHow?\t0\n", QQP),
    ("qqp", {"question1": "Why?", "question2": "How? ", "label": 0}, QQP),
    ("mnli", PAIR.format("label1\tgold_label", "neutral\tcontradiction"), (f"mnli {AS_NLI}", "contradiction")),
    ("mnli", NLI | {"label": 1}, (f"mnli {AS_NLI}", "neutral")),
    ("ax", "Logic\tPremise\tHypothesis\tLabel\n\tIt rains.\tIt is dry.\tneutral\n", (f"mnli {AS_NLI}", "neutral")),
    ("qnli", 'index\tquestion\tsentence\tlabel\n0\tWho said "no"?\t"No," said Al.\tnot_entailment\n', QNLI),
    ("qnli", {"question": 'Who said "no"?', "sentence": '"No," said Al.', "label": 1}, QNLI),
    ("wnli", WNLI, ("wsc: The cat saw the rat. *It* ran.", "entailment")),
    ("wnli_plain", PAIR.format("label", 0), ("wnli sentence1: It rains. sentence2: It is dry.", "not_entailment")),
    (
        "boolq",
        {"question": "is it", "passage": "It is.", "label": True},
        ("boolq passage: It is. question: is it", "True"),
    ),
    ("boolq", {"question": "is it", "passage": "No.", "label": 0}, ("boolq passage: No. question: is it", "False")),
    ("cb", NLI | {"label": "neutral", "idx": 0}, (f"cb {AS_NLI}", "neutral")),
    ("cb", NLI | {"label": 1}, (f"cb {AS_NLI}", "contradiction")),
    ("copa", COPA, ("copa choice1: It rose. choice2: It broke. premise: It fell. question: effect", "choice2")),
    ("multirc", MULTIRC, ("multirc question: Who ran? answer: Al paragraph: 1: Al ran. Bo sat.", "True")),
    ("record", RECORD, ("record query: @placeholder ran. entities: Al, Bo passage: Bo met Al", "Bo")),
    ("superglue_rte", NLI | {"label": "not_entailment", "idx": 0}, (f"rte {AS_NLI}", "not_entailment")),
    ("superglue_rte", NLI | {"label": 0}, (f"rte {AS_NLI}", "entailment")),
    ("axb", {"sentence1": "It rains.", "sentence2": "It is dry.", "label": 1}, (f"rte {AS_NLI}", "not_entailment")),
    ("axg", NLI | {"label": "entailment", "pair_id": 1}, (f"rte {AS_NLI}", "entailment")),
    ("wic", WIC | {"label": False}, ("wic sentence1: A bank. sentence2: To bank. word: bank", "False")),
    ("wic", WIC | {"label": 1}, ("wic sentence1: A bank. sentence2: To bank. word: bank", "True")),
    ("wsc", WSC | {"target": SPANS, "label": True}, ("wsc: The cat saw the rat and *it* ran.", "True")),
    ("wsc", WSC | SPANS | {"label": 0}, ("wsc: The cat saw the rat and *it* ran.", "False")),
    ("wsc_marked", WSC | {"target": SPANS, "label": False}, WSC_MARKED),
    (
        "dpr",
        {
            "sentence": "The hen hit Al as he ran, he said.",
            "pronoun": "he",
            "candidates": ["The hen", "Al"],
            "label": 1,
        },
        ("wsc: The hen hit Al as *he* ran, he said.", "Al"),
    ),
    ("wmt_en_fr", {"translation": {"en": "Yes.", "fr": "Oui."}}, ("translate English to French: Yes.", "Oui.")),
    ("wmt_en_ro", "en\tro\nYes.\tDa.\n", ("translate English to Romanian: Yes.", "Da.")),
    ("sst2", "sentence\tlabel\na joy . \t1\n", SST2),
    ("sst2", {"idx": 0, "sentence": "a joy . ", "label": 1}, SST2),
    ("sst2", {"sentence": "a joy .", "label": 1.0}, SST2),
    ("mrpc", '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t"Yes," he said.\tHe agreed.\n', MRPC),
    ("mrpc", {"sentence1": '"Yes," he said.', "sentence2": "He agreed.", "label": 1}, MRPC),
    ("rte", "index\tsentence1\tsentence2\tlabel\n0\tIt rains.\tIt is dry.\tnot_entailment\n", RTE),
    ("rte", {"sentence1": "It rains.", "sentence2": "It is dry.", "label": 1}, RTE),
    ("stsb", "index\tsentence1\tsentence2\tscore\n0\tA cat.\tA dog.\t3.750\n", STSB),
    ("stsb", {"sentence1": "A cat.", "sentence2": "A dog.", "label": 3.799999952316284}, STSB),
    (
        "squad",
        {"question": "Who won?", "context": "The U.S. won,\nin 1990.", "answers": {"text": ["U.S.", "The U.S."]}},
        ("question: Who won ? context: The U . S . won , in 1990 .", "U . S ."),
    ),
    ("cnn_dailymail", {"article": "Long.", "highlights": "One .\nTwo ."}, ("summarize: Long.", "One .\nTwo .")),
    ("wmt_en_de", {"translation": {"de": "Guten Tag.", "en": "Good day."}}, WMT),
    ("wmt_en_de", "de\ten\nGuten Tag.\tGood day.\n", WMT),
    ("lambada", {"text": "She said:\nwatch the signs"}, LAMBADA),
    ("lambada", {"context": "She said:\nwatch the", "continuation": "signs"}, LAMBADA),
    ("hellaswag", HELLASWAG, ("Home: How to cook. Boil WATER. Wait. The cook", " stirs it.")),
    ("hellaswag", {"activity_label": "Home", "ctx": "He", "endings": ["a", "b"], "label": 0}, ("Home: He", "a")),
    ("hellaswag", {"ctx": "Home: He", "endings": ["a", "b"], "label": 0}, ("Home: He", "a")),
]


@pytest.mark.parametrize(("task", "row", "expected"), SHIPPED)
def test_shipped_tasks_read_the_original_files_and_the_hubs(write, task, row, expected):
    (example,) = read_examples(load_task(task), [write("a.tsv" if isinstance(row, str) else "a.jsonl", row)])
    assert (example.input, example.target) == expected


def test_every_shipped_task_is_tested():
    assert sorted({"chat", *(task for task, _, _ in SHIPPED)}) == shipped_tasks()


def test_lists_give_alternatives_and_choices(write):
    (squad,) = read_examples(
        load_task("squad"), [write("a.jsonl", next(row for task, row, _ in SHIPPED if task == "squad"))]
    )
    assert squad.alternatives == ("The U . S .",)
    (hellaswag,) = read_examples(load_task("HellaSwag"), [write("a.jsonl", HELLASWAG)])
    assert hellaswag.choices == ("sings.. Stop", " stirs it.")


@pytest.mark.parametrize(("score", "text"), [("2.57", "2.6"), ("5", "5.0"), ("0.5", "0.4"), ("3,75", "3.8")])
def test_stsb_scores_go_in_steps_of_a_fifth(write, score, text):
    path = write("a.csv", f"sentence1;sentence2;score\na;b;{score}\n")
    assert read_examples(load_task("stsb"), [path])[0].target == text


def test_input_and_target_columns_need_no_task(write):
    assert read_examples(load_task(None), [write("a.csv", "Input,Target\nNA,007\n")]) == [Example("NA", "007")]


def test_labels_ignore_case_and_stray_spaces(write):
    task = load_task(
        str(write("t.yaml", 'input: "{a}"\ntarget: "{b}"\nlabels: {Very Good: yes, true: 1, 007: no, é: 1}'))
    )
    examples = read_examples(task, [write("a.csv", "a,b\nx, very  GOOD \nx,TRUE\nx,007\nx,Yes\nx,E\u0301\n")])
    assert [example.target for example in examples] == ["yes", "1", "no", "yes", "1"]


def test_templates_evaluate_nothing(write):
    task = load_task(str(write("t.yaml", 'input: "{{{a}}} %s $b"\ntarget: "{b}"')))
    (example,) = read_examples(task, [write("a.jsonl", {"a": "{b} \\1", "b": "{0.__class__}"})])
    assert example == Example("{{b} \\1} %s $b", "{0.__class__}")
    with pytest.raises(UserError, match=r"no column 'a\.__class__'"):
        read_examples(task.replace(input="{a.__class__}"), [write("a.jsonl", {"a": "x", "b": "y"})])


def test_choices_from_columns_with_the_answer_as_a_letter(write):
    text = 'input: "{q}"\nchoices: ["{a}", "{b}"]\ntarget: "{answer}"\nlabels: {A: 0, B: 1}\nscoring: likelihood'
    (example,) = read_examples(load_task(str(write("t.yaml", text))), [write("a.csv", "q,a,b,answer\n1+0?,1,2,a\n")])
    assert (example.target, example.choices) == ("1", ("1", "2"))


@pytest.mark.parametrize("order", [1, -1])
def test_aligned_files(write, order):
    paths = [write("a.en", '\ufeffGood day.\r\n\r\n"A\tb\u2028c\r\n\r\n'), write("a.de", "Guten Tag.\n\nx")]
    assert [(example.input, example.target) for example in read_examples(load_task("wmt_en_de"), paths[::order])] == [
        WMT,
        ('translate English to German: "A\tb\u2028c', "x"),
    ]
    assert read_examples(load_task(None), paths)[0] == Example("Good day.", "Guten Tag.")


def test_a_row_with_an_empty_side_is_kept_and_reported(write, capsys):
    assert len(read_examples(load_task(None), [write("a.csv", "input,target\na,b\nc,\n")])) == 2
    assert "a.csv, line 3: the input or the target is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "files", "message"),
    [
        ("sst2", {"a.tsv": "sentence\tlabel\na\t1\nb\t2\n"}, "a.tsv, line 3: the label '2' is not one of .*0, 1"),
        ("sst2", {"a.jsonl": {"sentence": "a", "label": -1}}, "use the validation split"),
        ("sst2", {"a.tsv": "index\tsentence\n0\ta\n"}, "no column 'label'. The columns found are: 'index', 'sentence'"),
        ("sst2", {"a.tsv": "sentence\tlabel\n"}, "no rows"),
        ("stsb", {"a.csv": "sentence1,sentence2,score\na,b,high\n"}, "line 2: 'high' is not a score"),
        ("lambada", {"a.jsonl": {"context": "a"}}, "no column 'text', nor 'continuation'. .*found are: 'context'"),
        (None, {"a.jsonl": {"input": "a", "target": []}}, "line 1: .* empty list"),
        ("squad", {"a.jsonl": {"question": "a", "context": "b"}}, "line 1: there is no column 'answers.text'"),
        ("cola", {"a.tsv": "a\t1\t\tFine.\nb\t2\t\tOdd.\n"}, "a.tsv, line 2: the label '2'"),
        ("cola", {"a.tsv": "a\t1\t\tFine.\nb\t0\tOdd.\n"}, "line 2: the row has 3 .* the first row has 4"),
        ("cola", {"a.tsv": "1\tFine.\n"}, "line 1: there is no column 'label' or .* should be: source, label"),
        ("hellaswag", {"a.jsonl": HELLASWAG | {"label": ""}}, "line 1: the answer '' is neither"),
        (None, {"a.jsonl": {"input": ["a", "b"], "target": "c"}}, "line 1: .* is a list"),
        ("wmt_en_de", {"a.en": "a\nb\n", "a.de": "a\n"}, "a.en has 2 lines, but .*a.de has 1"),
        ("wmt_en_de", {"a.en": "a\n"}, "Text files come as one pair"),
        ("rte", {"a.en": "a\n", "a.de": "a\n"}, "one input field and one target field"),
    ],
)
def test_bad_rows_are_refused(write, task, files, message):
    with pytest.raises(UserError, match=message):
        read_examples(load_task(task), [write(name, content) for name, content in files.items()])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target: {label}", "Put the template in quotes"),
        ("input: sentence", "names no column"),
        ('input: "{a"', "braces that name no column"),
        ("input:", "input: names no column"),
        ("target: label", "target: names no column"),
        ("metric: bleu", "Did you mean 'metrics'"),
        ("clean: {input: eval}", "Unknown clean-up 'eval'"),
        ("clean: {inptu: capitalize}", "Did you mean 'input'"),
        ("form: multi_rc", "Did you mean 'multirc'"),
        ("form: wsc", "wsc needs 2 labels"),
        ("exact_labels: true", "goes only with labels"),
        ("labels: {a: x, A: y}", "differ only in letter case"),
        ("scoring: likelihood\nmetrics: bleu", "only accuracy"),
    ],
)
def test_bad_task_files_are_refused(write, text, message):
    with pytest.raises(UserError, match=f"t.yaml: .*{message}"):
        load_task(str(write("t.yaml", text)))


@pytest.mark.parametrize(("text", "names"), [("metrics: [Not_Registered]", ("not_registered",)), ("metrics: []", ())])
def test_training_on_a_task_needs_no_metric(write, text, names):
    assert load_task(str(write("t.yaml", text))).metrics == names


def test_unknown_tasks():
    with pytest.raises(UserError, match="Did you mean 'sst2'"):
        load_task("sst-2")
    with pytest.raises(UserError, match="no task file"):
        load_task("mine.yaml")


class Words:
    """Tokens are words with their leading space, as in GPT-2."""

    eos_id, prefix_ids = "EOS", ()

    def encode(self, texts):
        return [[word for word in text.replace(" ", "| ").split("|") if word] for text in texts]

    encode_prompts = encode


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (("a b", " c d"), (["a", " b"], [" c", " d"])),
        (("a b ", "c"), (["a", " b"], [" c"])),
        (("a hel", "lo"), (["a"], [" hello"])),
        (("", "a"), (["EOS"], ["a"])),
    ],
)
def test_a_decoder_sees_the_tokens_of_the_whole_text(pair, expected):
    assert encode_pairs(Words(), [pair], encoder_decoder=False) == [expected]


def test_special_tokens_around_a_pair():
    llama = Words()
    llama.prefix_ids = ("BOS",)
    assert encode_pairs(llama, [("a", " b"), ("", "b")], encoder_decoder=False) == [
        (["BOS", "a"], [" b"]),
        (["BOS"], ["b"]),
    ]
    assert encode_pairs(Words(), [("a", "b")], encoder_decoder=True) == [(["a", "EOS"], ["b", "EOS"])]


def test_a_space_parts_prompt_and_answer_unless_the_template_does():
    assert for_decoder(Example("Q:", "a")) == ("Q:", " a")
    assert for_decoder(Example("Q:\n", "a")) == ("Q:\n", "a")
