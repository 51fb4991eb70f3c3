import functools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from rouge_score.tokenizers import DefaultTokenizer

from llm_jax.data.readers.tasks import Example, Task, load_task, shipped_tasks
from llm_jax.errors import UserError
from llm_jax.evaluation import metrics
from llm_jax.evaluation.measures.words import RougeTokenizer
from llm_jax.evaluation.metrics import check_metrics, measure, register_metric
from llm_jax.evaluation.tasks.kinds import load_scored_kind


@pytest.fixture(autouse=True)
def no_registered_metrics(monkeypatch):
    monkeypatch.setattr(metrics, "_registered", {})


def figures(task, targets, predictions):
    examples = [Example("", t) if isinstance(t, str) else Example("", t[0], tuple(t[1:])) for t in targets]
    return measure(load_task(task) if isinstance(task, str) else task, examples, predictions)[0]


def test_accuracy_and_the_f1_of_the_second_label():
    yes, no = "equivalent", "not_equivalent"
    # 2 true positives; 1 miss; 1 false alarm, and text that is no label as another; 1 true negative.
    result = figures("mrpc", [yes, yes, yes, no, no, no], [yes, " Equivalent", no, yes, "maybe", no])
    assert result == pytest.approx({"accuracy": 3 / 6, "f1": 4 / 7})


def test_f1_of_three_labels_is_their_mean():
    task = Task.parse({"labels": {0: "a", 1: "b", 2: "c", 3: "never"}, "metrics": "f1"})
    assert figures(task, list("aabc"), list("abb?"))["f1"] == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)


def test_squad_takes_the_best_answer_and_ignores_articles_and_punctuation():
    result = figures("squad", [["Denver", "The Broncos ."], "big big red dog", "cat"], ["broncos", "a big dog", ""])
    assert result == pytest.approx({"exact_match": 1 / 3, "f1": (1 + 2 / 3 + 0) / 3})


def test_correlations_take_other_text_as_minus_one():
    result = figures("stsb", ["0.0", "1.0", "2.0"], ["nan", "0.0", "4.0"])
    assert result == pytest.approx({"pearson": 5 / math.sqrt(2 * 14), "spearman": 1})
    assert math.isnan(figures("stsb", ["0.0", "1.0"], ["2.0", "2.0"])["pearson"])
    with pytest.raises(UserError, match="numbers as targets"):
        figures("stsb", ["high", "1.0"], ["1", "2"])


def test_bleu_is_of_the_corpus_and_takes_any_number_of_references():
    result = figures("wmt_en_de", ["a b c d e", ["u v w x", "p q r s"]], ["a b c d x", "p q r s"])
    assert result["bleu"] == pytest.approx(100 * (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25)


def test_the_papers_bleu_parts_punctuation_that_13a_leaves_on_a_word():
    result = figures("wmt_en_de", ["a b c „d“"], ["a b c „e“"])
    assert result["bleu_intl"] == pytest.approx(100 * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25)
    assert result["bleu"] == pytest.approx(100 * (3 / 4 * 2 / 3 * 1 / 2 * 1 / 2) ** 0.25)  # The last is smoothed.


def test_matthews_takes_other_text_as_one_more_class():
    yes, no = "acceptable", "unacceptable"
    assert figures("cola", [yes, yes, no], [yes, yes, yes]) == {"matthews": 0}
    result = figures("cola", [yes, yes, no, no], [yes, "Acceptable", no, no])
    assert result["matthews"] == pytest.approx((3 * 4 - 6) / math.sqrt((16 - 8) * (16 - 6)))


def test_cbs_f1_is_over_all_three_labels_and_other_text_is_nobodys_false_alarm():
    result = figures("cb", ["entailment", "entailment", "neutral"], ["entailment", "?", "neutral"])
    assert result == pytest.approx({"accuracy": 2 / 3, "f1": (2 / 3 + 0 + 1) / 3})


def test_multirc_matches_a_question_only_if_all_its_answers_are_right():
    rows = [("a", "True", "True"), ("b", "True", "True"), ("a", "False", "false"), ("b", "False", "False")]
    examples = [Example("", target, group=group) for group, target, _ in rows]
    result, _ = measure(load_task("multirc"), examples, [answer for _, _, answer in rows])
    assert result == pytest.approx({"f1": 4 / 5, "exact_match": 1 / 2})


def test_only_an_empty_answer_is_right_where_squad_2_has_none():
    result = figures("squad", ["", "", "cat", "cat"], ["", "dog", "", "cat"])
    assert result == {"exact_match": 1 / 2, "f1": 1 / 2}


def test_a_program_that_registers_its_own_matthews_keeps_it():
    register_metric("matthews", lambda *_: 7)
    task = Task.parse({"metrics": "matthews"})
    check_metrics(task, "t.yaml")
    assert figures(task, ["a"], ["b"]) == {"matthews": 7}


def test_a_metric_of_labels_needs_labels():
    with pytest.raises(UserError, match="matthews needs `labels`"):
        check_metrics(Task.parse({"metrics": "matthews"}), "t.yaml")


def test_two_forms_of_one_figure_are_refused_in_advance():
    with pytest.raises(UserError, match="macro_f1 and f1 give the same figure"):
        check_metrics(load_task("cb").replace(metrics=["f1", "macro_f1"]), "t.yaml")


def test_rouge_lsum_does_not_mind_the_order_of_sentences():
    result = figures("cnn_dailymail", ["a b .\nc d ."], ["c d . a b ."])
    assert result == pytest.approx({"rouge1": 1, "rouge2": 2 / 3, "rougeLsum": 1})


@pytest.mark.parametrize(
    ("target", "prediction", "rouge1", "rouge2"),
    [
        ("Кошка сидит на окне.", "кошка спит на окне", 3 / 4, 1 / 3),
        ("Η γάτα κάθεται εδώ", "η γάτα τρώει εδώ", 3 / 4, 1 / 3),
        ("बिल्ली यहाँ बैठी है", "बिल्ली यहाँ सोती है", 3 / 4, 1 / 3),  # Its vowel signs are no letters.
        ("القطة تجلس هنا الآن", "القطة تنام هنا الآن", 3 / 4, 1 / 3),
        ("고양이가 여기 앉아 있다", "고양이가 여기 누워 있다", 3 / 4, 1 / 3),
        ("猫在这里。", "猫在那里", 3 / 4, 1 / 3),
        ("мой iPhone 15", "мои\u0306 iphone 15", 1, 1),
    ],
)
def test_rouge_counts_the_words_of_any_script(target, prediction, rouge1, rouge2):
    assert figures("cnn_dailymail", [target], [target]) == {"rouge1": 1, "rouge2": 1, "rougeLsum": 1}
    result = figures("cnn_dailymail", [target], [prediction])
    assert result == pytest.approx({"rouge1": rouge1, "rouge2": rouge2, "rougeLsum": rouge1})


def test_english_has_rouge_scores_own_words():
    text = "Beyoncé’s naïve cafe\u0301 — £5.2m, 20°C, ½ of 5µg, 3² ﬁsh_cakes, Hawaiʻi ❤️ İzmir\u00a0don't 1ª"
    assert RougeTokenizer().tokenize(text) == DefaultTokenizer().tokenize(text)


@pytest.mark.parametrize(
    "text", ["今天的天气非常好", "きょうはいい天気ですね", "วันนี้อากาศดีมาก", "Сегодня очень хорошая погода"]
)
def test_bleu_of_a_text_against_itself_is_100_in_any_script(text):
    assert figures("wmt_en_de", [text], [text])["bleu"] == pytest.approx(100)


def test_a_few_chinese_characters_leave_bleus_usual_tokenizer():
    task = load_task("wmt_en_de")
    _, [definition, _] = measure(task, [Example("", "Peking heißt 北京")], ["Peking"])
    assert "tok:13a" in definition


def test_squads_f1_counts_characters_where_words_have_no_spaces():
    assert figures("squad", ["北京大学"], ["北京"]) == pytest.approx({"exact_match": 0, "f1": 2 / 3})


def mine(function, names=("mine",)):
    register_metric("mine", function)
    return measure(Task.parse({"metrics": names}), [Example("", "a"), Example("", "b")], ["a", "c"])


def test_a_registered_metric_gets_predictions_then_targets():
    calls = []
    mine(lambda *arguments: calls.append(arguments) or 0)
    assert calls == [(["a", "c"], ["a", "b"])]


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.int64(2), jnp.bfloat16(2)])
def test_any_kind_of_number_becomes_a_float(value):
    for result, name in ((value, "mine"), ({"Recall": value}, "Recall")):
        found, _ = mine(lambda *_, result=result: result)
        assert found == {name: 2.0} and type(found[name]) is float


@pytest.mark.parametrize("result", [None, "0.5", True, [0.5], np.ones(2), 1j, {}, {"a": "b"}, {1: 0.5}])
def test_a_result_that_is_no_number_is_refused(result):
    with pytest.raises(UserError, match=r"The metric 'mine' returned .* should return a number"):
        mine(lambda *_: result)


def test_the_first_line_of_the_docstring_is_the_definition():
    def documented(predictions, targets, value=1):
        """
        Always the same.

        More about it.
        """
        return value

    assert mine(documented)[1] == mine(functools.partial(documented, value=2))[1] == ["mine: Always the same."]
    assert mine(lambda *_: 1)[1] == ["mine: the user's own, given to register_metric"]


def test_a_users_name_can_be_registered_again_and_a_built_in_one_cannot():
    register_metric(" MINE", lambda *_: 1)
    assert mine(lambda *_: 2)[0] == {"mine": 2}
    with pytest.raises(UserError, match="'bleu' is a built-in metric"):
        register_metric("BLEU", lambda *_: 1)


@pytest.mark.parametrize(
    ("arguments", "wrong"),
    [(("", max), "name"), ((len, "mine"), "name"), (("mine", 0.5), "function"), (("mine", lambda one: 1), "function")],
)
def test_registering_needs_a_name_and_a_function(arguments, wrong):
    with pytest.raises(UserError, match=f"^{wrong} should .*takes a name and a function"):
        register_metric(*arguments)


def test_no_figure_overwrites_a_count():
    with pytest.raises(UserError, match="a figure named 'unknown_tokens'"):
        mine(lambda *_: {"unknown_tokens": 1})


def test_no_figure_overwrites_another():
    with pytest.raises(UserError, match="'accuracy' and 'mine' both give a figure named 'accuracy'"):
        mine(lambda *_: {"accuracy": 1}, ["accuracy", "mine"])


def test_the_nearest_name_may_be_a_registered_one():
    register_metric("brevity", lambda *_: 1)
    with pytest.raises(UserError, match="Did you mean 'brevity'"):
        check_metrics(Task.parse({"metrics": "brevty"}), "t.yaml")


@pytest.mark.parametrize("name", shipped_tasks())
def test_shipped_tasks_name_built_in_metrics(name):
    assert load_scored_kind(name, also=())  # It checks them.
