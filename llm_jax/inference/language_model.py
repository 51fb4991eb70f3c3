"""A loaded model: a module, its parameters and its tokenizer together."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import llm_jax
from llm_jax.arguments import as_ids, as_list, as_pairs, as_path, as_texts, require, wrong
from llm_jax.data.readers.corpus import digest
from llm_jax.data.readers.tasks import encode_pairs
from llm_jax.errors import UserError
from llm_jax.inference import programs, search
from llm_jax.inference.batching import Ids, Padded, batches, before_targets, bucket, pad, power_of_two
from llm_jax.inference.cache_check import can_share_a_prefix, require_cacheable
from llm_jax.inference.options import Options
from llm_jax.inference.prompts import check_ids, encode_blanks, encode_prompts, new_tokens, refuse_a_huge_text
from llm_jax.inference.weights import Weights, check_and_place, copy_to
from llm_jax.layers.config import Execution
from llm_jax.layers.stack.cache import Cache
from llm_jax.models.build import build
from llm_jax.models.config import ModelConfig
from llm_jax.models.costs import kv_cache_bytes
from llm_jax.models.loss import check_batch
from llm_jax.models.transformer import Params
from llm_jax.ops.matmul import exact_in_float32
from llm_jax.runs.checksums import checksums_and_finite
from llm_jax.runs.saved_model import SavedModel
from llm_jax.runs.stored_model import IN_MEMORY, StoredModel
from llm_jax.sharding.axes import shards
from llm_jax.sharding.memory import require_room
from llm_jax.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llm_jax.inference.streaming import Writer
    from llm_jax.tokenizers.chat.messages import Conversation

OnProgress = Callable[[int], None] | None  # gets the number of rows done so far


class Scores(NamedTuple):
    """One value for each token of a continuation."""

    log_probs: np.ndarray
    greedy: np.ndarray


class LanguageModel:
    """With several processes, all of them make the same calls, and all get the results."""

    def __init__(
        self,
        config: ModelConfig,
        params: Params,
        tokenizer: Tokenizer,
        mesh: Mesh,
        *,
        dtype: Any = jnp.float32,
        stop_ids: Collection[int] = (),
        trained_length: int | None = None,
        step: int | None = None,
    ) -> None:
        self.config, self.tokenizer, self.mesh, self.trained_length = config, tokenizer, mesh, trained_length
        self.step = step  # of the training that gave these weights, if it is known
        self.module = build(config, Execution(dtype))
        self._tuned_module = build(config, Execution(dtype, tuned=True))
        self.stop_ids = tuple(stop_ids) or tokenizer.stop_ids
        self._weights = Weights(params, mesh)

    def _repr_html_(self) -> str:
        """A notebook shows the inspector's page. That lies above this layer, and loads only when it is asked for."""
        return llm_jax.inspect(self)._repr_html_()

    @property
    def params(self) -> Params:
        """Plain nested dicts, for `module.apply`. What is assigned into them takes effect."""
        with jax.set_mesh(self.mesh):
            return self._weights.shared()

    def current_params(self) -> Params:
        """A snapshot. Unlike `params`, it does not make the model hold its layers stacked from now on."""
        with jax.set_mesh(self.mesh):
            return self._weights.stacked()

    def replace(self, *, params: Params) -> "LanguageModel":
        """A new model with these parameters, which may be NumPy's. They take the types and the layout of this one's."""
        return LanguageModel(
            self.config,
            check_and_place(self.current_params(), params),
            self.tokenizer,
            self.mesh,
            dtype=self.module.execution.dtype,
            stop_ids=self.stop_ids,
            trained_length=self.trained_length,
        )

    def save(self, folder: str | Path) -> None:
        """Writes a new or empty folder, which `load`, `init_from` and every command take as a MODEL."""
        description = {
            "model": self.config.model_dump(mode="json"),
            "stop_ids": list(self.stop_ids),
            "trained_length": self.trained_length,
        }
        with jax.set_mesh(self.mesh):
            params = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), self.current_params())
            SavedModel(as_path("folder", folder)).write(description, params, self.tokenizer)

    def as_stored(self) -> StoredModel:
        """For `export` and `init_from`. It is named by its weights, so that a run resumes only with the same ones."""
        with jax.set_mesh(self.mesh):
            checksums, _ = checksums_and_finite(jax.tree.leaves(self.current_params()))
        return StoredModel(
            f"{IN_MEMORY} {digest(checksums)[:8]}>",
            self.config,
            self.stop_ids,
            lambda abstract: copy_to(self.current_params(), abstract),
            trained_length=self.trained_length,
            loaded_tokenizer=self.tokenizer,
            step=self.step,
        )

    def loss(self, batch: Mapping[str, Any]) -> float:
        """The mean cross-entropy of a batch from `open_data`, without dropout."""
        check_batch(self.config, batch)
        arrays = {name: np.asarray(array) for name, array in batch.items()}
        for name in arrays.keys() & {"inputs", "tokens", "targets"}:
            for index, row in enumerate(as_list(f"batch[{name!r}]", arrays[name], "rows of ids")):
                what = f"batch[{name!r}][{index}]"
                check_ids(self.config, as_ids(what, row), what)
        with self._running():
            nats = programs.cross_entropy(self._tuned_module, self._weights.stacked(), arrays)
        return float(nats) / max(float(arrays["weights"].sum()), 1)

    def generate(self, prompts: Iterable[str], *, on_progress: OnProgress = None, **options: Any) -> list[str]:
        """The text that follows each prompt. Where a T5 prompt has sentinels, they mark the answers in it.

        Options: max_new_tokens; beams and length_penalty; or temperature, top_k, top_p and seed. Greedy by default.
        """
        rows = encode_prompts(self.config, self.tokenizer, as_texts("prompts", prompts))
        texts = self._continue(rows, on_progress, options)
        return [self._decode_after(row, text) for row, text in zip(rows, texts, strict=True)]

    def chat(
        self,
        conversations: Iterable["Conversation"],
        *,
        chat_template: str | Path | None = None,
        special_tokens: bool = False,
        on_progress: OnProgress = None,
        **options: Any,
    ) -> list[str]:
        """The assistant's next turn in each conversation, which is a list like [{"role": "user", "content": "Hello"}].

        `chat_template` names another than the model's own: a built-in one, a .jinja file or a MODEL. With
        `special_tokens`, those that a content spells are tokens, not text. The other options are `generate`'s.
        """
        from llm_jax.inference.chat import chat_encoder, encode_chats

        listed = as_list("conversations", conversations, "a list of conversations, each a list of turns")
        if listed and isinstance(listed[0], Mapping):
            raise wrong("conversations", listed, "a list of conversations, even for one: [[turn, ...]]")
        require("special_tokens", special_tokens, bool, "True or False")
        template = None if chat_template is None else as_path("chat_template", chat_template, "a name or a path")
        max_new_tokens = Options.parse(options).max_new_tokens
        encoder = chat_encoder(self.config, self.tokenizer, template, special_tokens)
        places = [f"conversations[{index}]" for index in range(len(listed))]
        prompts = encode_chats(self.config, encoder, listed, max_new_tokens, places)
        answers = self._continue(prompts, on_progress, options, encoder.tokenizer.stop_ids)
        return [self.tokenizer.decode(answer) for answer in answers]

    def fill_blanks(self, prompts: Iterable[str], *, on_progress: OnProgress = None, **options: Any) -> list[str]:
        """Each prompt with [the model's text] in place of its sentinels. One that the model left open stays."""
        prompts = as_texts("prompts", prompts)
        rows, sentinels = encode_blanks(self.config, self.tokenizer, prompts), set(self.tokenizer.sentinel_ids)
        if not all(sentinels.intersection(row) for row in rows):
            raise UserError(
                "Filling blanks needs a T5 model or another with sentinels, and a blank such as <extra_id_0> in each "
                "prompt."
            )
        filled = []
        for prompt, text in zip(prompts, self._continue(rows, on_progress, options), strict=True):
            starts = [place for place, token in enumerate(text) if token in sentinels]
            for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
                blank = f"<extra_id_{self.tokenizer.sentinel_ids.index(text[start])}>"
                prompt = prompt.replace(blank, f"[{self.tokenizer.decode(text[start + 1 : end]).strip()}]")
            filled.append(prompt)
        return filled

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """The summed log-probability of each (input, target)'s target; for T5 with its EOS."""
        pairs = as_pairs("pairs", pairs, '("The sky is", " blue")')
        for index, pair in enumerate(pairs):
            for text in as_texts(f"pairs[{index}]", pair):
                refuse_a_huge_text(self.config, self.tokenizer, text, f"pairs[{index}]")
        encoded = encode_pairs(self.tokenizer, pairs, encoder_decoder=self.config.encoder_decoder)
        return [float(scores.log_probs.sum(dtype=np.float64)) for scores in self.score_ids(encoded)]

    def generate_ids(
        self,
        prompts: Iterable[Ids],
        *,
        prefix: Ids = (),
        stop_ids: Collection[int] = (),
        on_progress: OnProgress = None,
        **options: Any,
    ) -> list[list[int]]:
        """The ids after `prefix` + each prompt, with the stop token if one ended them. The prefix is read once."""
        chosen, config = Options.parse(options), self.config
        listed = as_list("prompts", prompts, "a list of lists of ids")
        prompts = [as_ids(f"prompts[{index}]", prompt) for index, prompt in enumerate(listed)]
        prefix, stop_ids = as_ids("prefix", prefix), as_ids("stop_ids", stop_ids)
        rows = [[*prefix, *prompt] for prompt in prompts]
        limits = [new_tokens(config, row, chosen.max_new_tokens) for row in rows]
        stops, banned = self._stops_and_banned(stop_ids)
        capacity = bucket(max(limits, default=0))
        texts: list[list[int]] = [[] for _ in rows]
        with self._running():
            params = self._weights.unstacked()
            needs = [max(1, len(prompt)) for prompt in prompts]
            for members, padded, shared in self._batches(
                params, rows, needs, prefix, capacity, chosen.beams, on_progress
            ):
                self._require_room(padded.tokens.shape[1] + len(prefix) + capacity, len(padded.tokens) * chosen.beams)
                filler = [0] * (len(padded.tokens) - len(members))
                rules = search.Rules(np.array([limits[row] for row in members] + filler, np.int32), stops, banned)
                sampling = search.Sampling.of(chosen, members + filler) if chosen.samples else None
                arguments = (padded, shared, rules, sampling, chosen.length_penalty, capacity, chosen.beams)
                tokens, lengths = jax.device_get(programs.generate(self._tuned_module, params, *arguments))
                for place, row in enumerate(members):
                    texts[row] = tokens[place, : lengths[place]].tolist()
        return texts

    def writer(self, *, stop_ids: Collection[int] = ()) -> "Writer":
        """For one text after another, a token at a time."""
        from llm_jax.inference.streaming import Writer

        with self._running():
            params = self._weights.unstacked()
            require_cacheable(self._tuned_module, params)
        return Writer(self._tuned_module, params, self._running, self._require_room, *self._stops_and_banned(stop_ids))

    def score_ids(
        self, pairs: Iterable[tuple[Ids, Ids]], *, prefix: Ids = (), on_progress: OnProgress = None
    ) -> list[Scores]:
        """Scores each (context, continuation)'s continuation. `prefix` goes before every context, and is read once."""
        pairs = [
            (as_ids(f"pairs[{index}][0]", context), as_ids(f"pairs[{index}][1]", target))
            for index, (context, target) in enumerate(as_pairs("pairs", pairs, "([5, 6], [7])"))
        ]
        prefix = as_ids("prefix", prefix)
        left = not self.config.encoder_decoder
        rows, needs = [], []
        for context, target in pairs:
            check_ids(self.config, [*prefix, *context], "A context")
            if len(target):
                check_ids(self.config, target, "A target")
            rows.append([*prefix, *context, *(target[:-1] if left else ())])
            check_ids(self.config, rows[-1], "A context with its target")
            needs.append(max(len(rows[-1]) - len(prefix), len(target), 1))
        scores: dict[int, Scores] = {}
        with self._running():
            params = self._weights.stacked()
            for members, padded, shared in self._batches(params, rows, needs, prefix, 0, 1, on_progress):
                targets = [pairs[row][1] for row in members]
                size, width = padded.tokens.shape
                width = min(width, max(8, power_of_two(max(map(len, targets)))))
                tokens, real = pad(targets, size, width, left=left)
                in_prefix = before_targets(padded, targets) if self.config.prefix_lm else None
                results = jax.device_get(programs.score(self._tuned_module, params, padded, tokens, shared, in_prefix))
                for place, row in enumerate(members):
                    scores[row] = Scores(*(result[place, real[place] > 0] for result in results))
        return [scores[row] for row in range(len(rows))]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with jax.set_mesh(self.mesh), exact_in_float32(self.module.execution.dtype):
            yield

    def _batches(
        self,
        params: Params,
        rows: list[list[int]],
        needs: list[int],
        prefix: Ids,
        capacity: int,
        beams: int,
        on_progress: OnProgress,
    ) -> Iterator[tuple[list[int], Padded, programs.Prefix | None]]:
        """Each row begins with `prefix`, and `needs` its last so many tokens computed."""
        require("on_progress", on_progress, Callable | None, "a function of the number of rows done")
        config, pieces, done = self.config, shards("batch"), 0
        cache: Cache | None = None
        shares_prefix = len(prefix) > 0 and len(rows) > 0 and can_share_a_prefix(config)
        if capacity or shares_prefix:
            require_cacheable(self._tuned_module, params)
        if shares_prefix:
            cache = programs.read_prefix(
                self._tuned_module, params, pad([prefix], pieces, bucket(len(prefix)), left=True)
            )
        else:
            needs, prefix = [max(need, len(row)) for need, row in zip(needs, rows, strict=True)], ()
        for members, size in batches(needs, len(prefix) + capacity, beams, pieces):
            width = bucket(needs[members[0]])
            padded = pad([rows[row][-width:] for row in members], size, width, left=not config.encoder_decoder)
            dropped = np.zeros(size, np.int32)
            dropped[: len(members)] = [len(prefix) - max(len(rows[row]) - width, 0) for row in members]
            yield members, padded, None if cache is None else programs.Prefix(cache, dropped)
            done += len(members)
            if on_progress:
                on_progress(done)

    def _stops_and_banned(self, more_stop_ids: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Both are masks over the vocabulary."""
        ids = np.arange(self.config.vocab_size)
        stops = np.isin(ids, [*self.stop_ids, *more_stop_ids])
        banned = ((ids >= self.tokenizer.vocab_size) | (ids == self.tokenizer.pad_id)) & ~stops
        return stops, banned

    def _require_room(self, tokens: int, rows: int) -> None:
        config, itemsize = self.config, jnp.dtype(self.module.execution.dtype).itemsize
        cache = tokens * kv_cache_bytes(config, itemsize) // shards("kv_heads")
        needed = rows * (cache + 4 * config.vocab_size) // shards("batch")
        require_room("Generation", needed, self.mesh, "Lower beams or max_new_tokens.")

    def _continue(
        self,
        rows: list[list[int]],
        on_progress: OnProgress,
        options: dict[str, Any],
        more_stop_ids: Collection[int] = (),
    ) -> list[list[int]]:
        """Without the stop token."""
        asked_for = as_ids("stop_ids", options.get("stop_ids", ()))
        options = options | {"stop_ids": [*asked_for, *more_stop_ids]}
        texts = self.generate_ids(rows, on_progress=on_progress, **options)
        stop_ids = {*self.stop_ids, *more_stop_ids}
        return [text[:-1] if text and text[-1] in stop_ids else text for text in texts]

    def _decode_after(self, prompt: list[int], ids: list[int]) -> str:
        tokenizer = self.tokenizer
        if self.config.encoder_decoder:
            has_blanks = not set(tokenizer.sentinel_ids).isdisjoint(prompt)
            return tokenizer.decode(ids, specials=has_blanks)
        # Decoded alone, a SentencePiece text would lose the space that parts it from its prompt.
        before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + ids)
        return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids)
