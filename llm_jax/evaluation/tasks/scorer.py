"""Scores a task's rows, by generating an answer or by the likelihood of given ones."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from llm_jax.data.readers.tasks import Example, Task
from llm_jax.evaluation.measures.labels import is_right
from llm_jax.evaluation.metrics import figure_names, measure
from llm_jax.evaluation.result import Evaluation, Progress
from llm_jax.evaluation.tasks.answers import AnswerForm, gap_after_prompt
from llm_jax.evaluation.tasks.prompts import Pair, PromptEncoder, Prompts
from llm_jax.evaluation.tasks.shots import with_shared_prefix
from llm_jax.inference.language_model import LanguageModel, Scores

_JOINING_TOKENS = 8  # Of a prompt: enough to hold its last whole character.


@dataclasses.dataclass(frozen=True)
class TaskScorer:
    task: Task
    examples: Sequence[Example]
    prompts: Prompts
    beams: int = 1
    max_new_tokens: int = 0
    stops_early: bool = True  # Saves time, but some rows are then run again, in batches of other shapes.

    @classmethod
    def prepare(cls, task: Task, examples: Sequence[Example], encoder: PromptEncoder, beams: int) -> "TaskScorer":
        if task.scoring == "likelihood":
            return cls(task, examples, encoder.for_likelihood(examples))
        room = encoder.config.max_length if encoder.config.encoder_decoder else max(encoder.length // 2, 1)
        max_new_tokens = min(task.max_new_tokens, room)
        return cls(task, examples, encoder.for_generation(examples, max_new_tokens), beams, max_new_tokens)

    def figure_names(self) -> list[str]:
        """Those that `run` will give."""
        if self.task.scoring == "generation":
            return figure_names(self.task, self.examples)
        if self.examples[0].choices:
            return [*figure_names(self.task, self.examples), "accuracy_norm"]
        return ["accuracy", "log_likelihood", "perplexity"]

    def content(self) -> object:
        return [(example.input, example.target) for example in self.examples]

    def with_fixed_shapes(self) -> "TaskScorer":
        return dataclasses.replace(self, stops_early=False)

    def run(self, lm: LanguageModel, progress: Progress) -> Evaluation:
        if self.task.scoring == "generation":
            return self._generate(lm, progress)
        scores = with_shared_prefix(lm.score_ids, self.prompts.pairs, self.prompts.prefix, progress)
        return self._choose(scores) if self.examples[0].choices else self._complete(scores)

    def _generate(self, lm: LanguageModel, progress: Progress) -> Evaluation:
        form = AnswerForm.of(self.examples, decoder_only=not lm.config.encoder_decoder)
        answers = []
        unfinished = 0
        for row, ids in enumerate(self._write(lm, form, progress)):
            text = self._decode(lm, row, ids)
            if not form.has_ended(text) and ids[-1] not in lm.stop_ids:
                unfinished += 1
            answers.append(form.answer(text))

        search = "greedy" if self.beams == 1 else f"{self.beams} beams, with T5's length penalty of 0.6"
        ending = f"EOS or {form.stop!r}" if form.stop else "EOS"
        method = f"generation: {search}, up to {ending} or {self.max_new_tokens} tokens"
        if unfinished:
            method += f", which {unfinished:,} rows reached"
        rules = self.task.rules
        predictions = list(map(rules.prediction, self.examples, answers))
        records = []
        for example, answer, prediction in zip(self.examples, answers, predictions, strict=True):
            evidence = (
                {"candidate": example.candidate, "answer": answer} if example.candidate or answer != prediction else {}
            )
            records.append(evidence | {"prediction": prediction})
        figures, definitions = self._measure(predictions)
        return self._result(figures, [method, *self.prompts.protocol, *rules.protocol, *definitions], records)

    def _measure(self, predictions: list[str]) -> tuple[dict[str, float], list[str]]:
        if not self.examples[0].labelled:
            return {}, ["labels: the data has none, so there are no figures"]
        return measure(self.task, self.examples, predictions)

    def _write(self, lm: LanguageModel, form: AnswerForm, progress: Progress) -> list[list[int]]:
        """Each row's ids. To stop at a token that holds the answer's end only saves time: the text decides."""

        def generate(rows: list[Pair], **options: Any) -> list[list[int]]:
            prompts = [prompt for prompt, _ in rows]
            return lm.generate_ids(prompts, max_new_tokens=self.max_new_tokens, beams=self.beams, **options)

        stop_ids = set()
        if form.stop and self.stops_early:
            stop_ids = {token for token in range(lm.tokenizer.vocab_size) if form.stop in lm.tokenizer.decode([token])}
        pairs, prefix = self.prompts.pairs, self.prompts.prefix
        outputs = with_shared_prefix(functools.partial(generate, stop_ids=stop_ids), pairs, prefix, progress)
        stopped_before_answering = [
            row
            for row, ids in enumerate(outputs)
            if ids[-1] in stop_ids and not form.has_ended(self._decode(lm, row, ids))
        ]
        again = with_shared_prefix(generate, [pairs[row] for row in stopped_before_answering], prefix, progress)
        for row, ids in zip(stopped_before_answering, again, strict=True):
            outputs[row] = ids
        return outputs

    def _decode(self, lm: LanguageModel, row: int, ids: list[int]) -> str:
        """Without transformers' clean-up of spaces, as in T5's scoring: the targets have not been through it."""
        decode = functools.partial(lm.tokenizer.decode, clean_up=False)
        if ids[-1] in lm.stop_ids:
            ids = ids[:-1]
        if lm.config.encoder_decoder:
            return decode(ids)
        # Decoded alone, a SentencePiece text would lose its first space.
        prompt, _ = self.prompts.pairs[row]
        tail = prompt[-_JOINING_TOKENS:]
        before, whole = decode(tail), decode(tail + ids)
        text = whole.removeprefix(before) if whole.startswith(before) else decode(ids)
        return text.removeprefix(gap_after_prompt(self.examples[row]))

    def _choose(self, scores: list[Scores]) -> Evaluation:
        """Multiple choice: the likeliest choice is the answer."""
        sums = (float(score.log_probs.sum()) for score in scores)
        records = []
        right_by_length = []
        for row in self.examples:
            totals = list(itertools.islice(sums, len(row.choices)))
            per_character = np.divide(totals, [max(len(choice), 1) for choice in row.choices])
            right_by_length.append(is_right(row, row.choices[np.argmax(per_character)]))
            prediction = row.choices[np.argmax(totals)]
            records.append({"prediction": prediction, "choices": row.choices, "log_likelihoods": totals})
        figures, definitions = self._measure([str(record["prediction"]) for record in records])
        lines = [
            "likelihood: the choice with the highest summed log-probability is the answer",
            *self.prompts.protocol,
            *definitions,
        ]
        if self.examples[0].labelled:
            figures["accuracy_norm"] = fmean(right_by_length)
            lines.append(
                "accuracy_norm: the same after dividing by each choice's length in characters, as lm-eval's acc_norm"
            )
        return self._result(figures, lines, records)

    def _complete(self, scores: list[Scores]) -> Evaluation:
        """LAMBADA's measure: would greedy decoding have written the target?"""
        right = [bool(score.greedy.all()) for score in scores]
        totals = [float(score.log_probs.sum()) for score in scores]
        figures = {
            "accuracy": fmean(right),
            "log_likelihood": fmean(totals),
            "perplexity": float(np.exp(-fmean(totals))),
        }
        lines = [
            "likelihood of the whole target",
            *self.prompts.protocol,
            f"accuracy: in {sum(right):,} of {len(right):,} rows, each of the target's tokens is the likeliest",
            "log_likelihood: in nats, summed over a target and averaged over rows; perplexity is exp of its negative",
        ]
        records = [{"correct": hit, "log_likelihood": total} for hit, total in zip(right, totals, strict=True)]
        return self._result(figures, lines, records)

    def _result(self, figures: dict[str, float], protocol: list[str], records: list[dict[str, Any]]) -> Evaluation:
        rows = []
        for example, record in zip(self.examples, records, strict=True):
            target = {"target": example.target} if example.labelled else {}
            rows.append({"input": example.input} | target | record)
        return Evaluation(figures, protocol, rows)
