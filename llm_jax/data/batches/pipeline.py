"""Batches as a pure function of the seed and the step, so a run resumes from its step alone, on any number of hosts."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llm_jax import terminal
from llm_jax.data.batches.order import fold_in, interleave, permute, weights_by_size
from llm_jax.data.batches.read_ahead import ReadAhead
from llm_jax.data.batches.run_data import RunData
from llm_jax.data.batches.sources import Batch, OpenedSources, RowSource, name_of
from llm_jax.data.readers.corpus import digest
from llm_jax.storage import Fetcher
from llm_jax.tokenizers.tokenizer import Tokenizer

_PREFETCHED = 3  # batches
_SHOWN = 48  # tokens of an example
_PROMPT_TOKENS = 16
_PROMPT_SENTINELS = 3
_SAMPLE_ROWS = 8
_CORPUS_SIZE = 1_000_000  # T5's for C4: the most examples that a corpus counts as beside tasks, if there is no cap
_UNIGRAM_TOKENS = 1 << 21  # at most, from which the unigram model is counted
_UNIGRAM_ROWS = 8192
_NOISE, _PACKING, _ORDER = range(3)  # Streams of randomness. Source n takes _ORDER + n.


def _stream_key(seed: int, stream: int) -> np.ndarray:
    return fold_in(fold_in(seed % 2**64, 0), stream)


def packing_key(seed: int) -> np.ndarray:
    return _stream_key(seed, _PACKING)


class TrainingData:
    def __init__(self, data: RunData, opened: OpenedSources, tokenizer: Tokenizer, batch_size: int, seed: int) -> None:
        self.tokenizer = tokenizer
        self.reader_version = data.reader_version
        self._opened = opened
        self._batch_size = batch_size
        self._seed = seed
        self._names = [name_of(source) for source in data.train]
        sizes = [rows.size for rows in opened.train]
        weights = [source.weight for source in data.train if source.weight]
        if not weights:
            weights = weights_by_size(_sizes_to_mix_by(data, opened.train), data.mixture_temperature)
        self._shares = np.divide(weights, sum(weights))
        # A weight is a share of the examples, and a row of one task may hold more of them than a row of another.
        rates = self._shares / [rows.examples_per_row for rows in opened.train]
        self._row_shares = (rates / rates.sum()).tolist()
        trained_on = opened.content[: len(sizes)]
        self.fingerprint = digest([trained_on, sizes, [f"{share:.9g}" for share in self._shares]])

    def batch(self, step: int, rows: slice | np.ndarray = slice(None)) -> Batch:
        """The batch of update `step`, counted from 0, or a host's `rows` of it."""
        return self._take(step * self._batch_size + np.arange(self._batch_size)[rows])

    def _take(self, numbers: np.ndarray) -> Batch:
        """The rows with these numbers in the whole run."""
        noise_keys = fold_in(_stream_key(self._seed, _NOISE), numbers)
        parts, order = [], []
        for source, rows, indices, shifts in self._by_source(numbers):
            parts.append(source.take(indices, shifts, noise_keys[rows]))
            order.append(rows)
        return _select(_join(parts), np.argsort(np.concatenate(order)))

    def _by_source(self, numbers: np.ndarray) -> Iterator[tuple[RowSource, np.ndarray, np.ndarray, np.ndarray]]:
        """Each source, which of `numbers` are its own, and their indices and shifts in it."""
        origins, counts = interleave(numbers, self._row_shares)
        for origin in np.unique(origins):
            source = self._opened.train[origin]
            rows = np.flatnonzero(origins == origin)
            epochs, places = np.divmod(counts[rows], source.count)
            epoch_keys = fold_in(_stream_key(self._seed, _ORDER + origin), epochs)
            indices = permute(places, source.count, epoch_keys)
            random_shifts = (epoch_keys >> np.uint64(1)).astype(np.int64)
            yield source, rows, indices, np.where(epochs > 0, random_shifts, 0)  # The first epoch sees each token once.

    def batches(self, start: int, rows: slice | np.ndarray = slice(None)) -> Generator[Batch, None, None]:
        """The batches from step `start` on, made ahead in a thread that ends on `close()`."""
        with ThreadPoolExecutor(1, "batches") as pool, self._reading_ahead(start, rows) as wait_for:

            def make(step: int) -> Batch:
                wait_for(step)
                return self.batch(step, rows)

            ahead = deque(pool.submit(make, start + step) for step in range(_PREFETCHED))
            for step in itertools.count(start + _PREFETCHED):
                ahead.append(pool.submit(make, step))
                yield ahead.popleft().result()

    @contextlib.contextmanager
    def _reading_ahead(self, start: int, rows: slice | np.ndarray) -> Iterator[Callable[[int], None]]:
        """Gives a function that waits until a step's rows are at hand."""
        if not any(source.fetch for source in self._opened.train):
            yield lambda step: None
            return
        own_rows = np.arange(self._batch_size)[rows]

        def fetch(steps: range, fetcher: Fetcher) -> None:
            numbers = np.array(steps)[:, None] * self._batch_size + own_rows
            for source, _, indices, shifts in self._by_source(numbers.ravel()):
                if source.fetch:
                    source.fetch(indices, shifts, fetcher)

        with contextlib.closing(ReadAhead(fetch, start, len(own_rows))) as read_ahead:
            yield read_ahead.wait_for

    def eval_batches(self, limit: int, rows: slice | np.ndarray = slice(None)) -> list[Batch]:
        """All that is held out or, if that exceeds `limit` batches, rows spread evenly over it. No seed moves them."""
        sources = self._opened.held_out
        counts = _equal_parts([source.count for source in sources], limit * self._batch_size)
        held_out = _join([_spread_rows(source, count) for source, count in zip(sources, counts, strict=True) if count])
        total = sum(counts)
        batches = []
        for first in range(0, total, self._batch_size):
            places = first + np.arange(self._batch_size)[rows]
            batch = _select(held_out, np.minimum(places, total - 1))
            batch["weights"][places >= total] = 0  # The last batch is filled with copies, which do not count.
            batches.append(batch)
        return batches

    def unigram_loss(self, limit: int) -> float:
        """The loss on `eval_batches(limit)` of guessing each target by its frequency among the training targets."""
        held_out = _join(self.eval_batches(limit))
        width = held_out.get("inputs", held_out["tokens"]).shape[1]
        four_epochs = 4 * sum(source.count for source in self._opened.train)
        rows = min(max(_UNIGRAM_TOKENS // width, 1), _UNIGRAM_ROWS, four_epochs)
        train_targets = _counted_targets(self._take(np.arange(rows)))
        held_out_targets = _counted_targets(held_out)
        # An objective may use ids that the model has beyond the tokenizer's.
        ids = max(self.tokenizer.vocab_size, held_out_targets.max(initial=0) + 1)
        counts = np.bincount(train_targets, minlength=ids) + 0.5
        return float(-np.log(counts / counts.sum())[held_out_targets].mean())

    def describe(self, steps: int) -> list[tuple[str, str]]:
        """(label, text) lines to show before the first step."""
        opened = self._opened
        lines = [("data", self._describe_source(origin, steps)) for origin in range(len(opened.train))]
        held_out: Counter[str] = Counter()
        for rows in opened.held_out:
            held_out[rows.unit] += rows.size
        lines.append(("held out", " and ".join(f"{size:,} {unit}" for unit, size in held_out.items())))
        unknown = opened.unknown / opened.tokens
        lines.append(("tokenizer", f"{self.tokenizer.vocab_size:,} ids; {unknown:.2%} of the tokens are unknown"))
        if opened.chat_template:
            lines.append(("template", opened.chat_template))
        if opened.examples:
            cut = f"{opened.cut:,} of {opened.examples:,} examples are cut by the length"
            if opened.left_out:
                cut += f"; {opened.left_out:,} of them have nothing left to learn, and are left out"
            lines.append(("cut", cut))
        given, target = _first_example(self.batch(0, slice(1)))
        if len(given):
            return [*lines, ("input", self.show(given)), ("target", self.show(target))]
        return [*lines, ("example", self.show(target))]

    def _describe_source(self, origin: int, steps: int) -> str:
        rows = self._opened.train[origin]
        facts = [f"{rows.size:,} {rows.unit}"]
        if rows.examples_per_row > 1:
            facts.append(f"{rows.examples_per_row:.1f} to a row")
        if len(self._names) > 1:
            facts.append(f"{self._shares[origin]:.1%} of the mixture")
        epochs = steps * self._batch_size * self._row_shares[origin] / rows.count
        facts.append(f"{epochs:.3g} epochs" if epochs < 100 else f"{epochs:,.0f} epochs")
        return f"{self._names[origin]}: {', '.join(facts)}"

    def show(self, ids: Sequence[int] | np.ndarray) -> str:
        """Their start, on one line and with the control tokens."""
        text = self.tokenizer.decode(ids[:_SHOWN], specials=True)
        if len(ids) > _SHOWN:
            text += " ..."
        return terminal.printable(text).replace("\n", "\\n")

    def sample_example(self) -> tuple[np.ndarray, np.ndarray]:
        """What the model is given, and what it must predict, in an example of the first held-out source."""
        candidates = _spread_rows(self._opened.held_out[0], _SAMPLE_ROWS)
        examples = [_first_example(_select(candidates, np.array([row]))) for row in range(_SAMPLE_ROWS)]
        first = len(self.tokenizer.prefix_ids)
        for given, target in examples:
            # With i.i.d. noise, a sentinel that begins the input has none in the target.
            if not np.isin(given[: first + 1], self.tokenizer.sentinel_ids).any():
                return given, target
        return examples[0]

    def sample_prompt(self) -> str:
        """A short held-out prompt: an example's input, up to its first few sentinels, or the start of a text."""
        prompt, target = self.sample_example()
        if self._opened.held_out[0].unit == "tokens":
            sentinels = np.flatnonzero(np.isin(prompt, self.tokenizer.sentinel_ids))[:_PROMPT_SENTINELS]
            if len(sentinels):
                prompt = prompt[: sentinels[-1] + 1]
            elif len(prompt) <= 1:
                prompt = target[: min(_PROMPT_TOKENS, len(target) // 2 + 1)]
        controls = [self.tokenizer.eos_id, self.tokenizer.unk_id, *self.tokenizer.prefix_ids]
        return self.tokenizer.decode([token for token in prompt if token not in controls], specials=True)


def _sizes_to_mix_by(data: RunData, sources: Sequence[RowSource]) -> list[float]:
    """Beside tasks, a corpus counts its rows as examples. A source's own `size` is not capped."""
    has_tasks = any(rows.unit == "examples" for rows in sources)
    sizes = []
    for source, rows in zip(data.train, sources, strict=True):
        if source.size:
            sizes.append(source.size)
        elif has_tasks and rows.unit == "tokens":
            sizes.append(min(rows.count, data.mixture_cap or _CORPUS_SIZE))
        else:
            sizes.append(min(rows.size, data.mixture_cap or rows.size))
    return sizes


def _equal_parts(sizes: Sequence[int], room: int) -> list[int]:
    """Shares `room` out equally. What a small source cannot fill goes to the larger ones."""
    parts = [0] * len(sizes)
    smallest_first = sorted(range(len(sizes)), key=lambda source: sizes[source])
    for done, source in enumerate(smallest_first):
        parts[source] = min(sizes[source], room // (len(sizes) - done))
        room -= parts[source]
    return parts


def _spread_rows(source: RowSource, count: int) -> Batch:
    """`count` rows from all over a source, with noise that depends on their places alone."""
    indices = np.arange(count) * source.count // count
    return source.take(indices, shifts=np.zeros_like(indices), keys=indices)


def _counted_targets(batch: Batch) -> np.ndarray:
    return batch["targets"][batch["weights"] > 0]


def _first_example(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """What the model is given and what it must predict, in the first segment of the first row."""
    row = {name: array[0] for name, array in batch.items()}
    if "segments" not in row:
        nothing = row["tokens"][:0]
        return row.get("inputs", nothing), _counted_targets(row)
    in_first = row["segments"] == 1
    is_learned = in_first & (row["weights"] > 0)
    start = int(is_learned.argmax())
    learned_in_a_row = np.logical_and.accumulate(is_learned[start:])  # A conversation goes on after its first answer.
    target = row["targets"][start:][learned_in_a_row]
    if "inputs" in row:
        return row["inputs"][row["input_segments"] == 1], target
    return row["tokens"][: start + 1], target


def _join(parts: Sequence[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _select(batch: Batch, rows: np.ndarray) -> Batch:
    return {name: array[rows] for name, array in batch.items()}
