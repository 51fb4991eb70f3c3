"""`llm-jax generate`."""

import io
import json
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from llm_jax import storage, terminal
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

if TYPE_CHECKING:
    from llm_jax.models.config import ModelConfig
    from llm_jax.tokenizers.tokenizer import Tokenizer

Precision = Annotated[str, typer.Option(help="float32 or bfloat16; auto is bfloat16 on a TPU or a recent GPU.")]
_MESH_SETTING = re.compile(r"mesh(\.\w+)?=")


class _Prompt(NamedTuple):
    place: str  # for a refusal
    text: str


def mesh_settings(settings: list[str]) -> dict[str, int] | None:
    """`["mesh.tensor=2"]` as `load` takes it."""
    from llm_jax.settings.overrides import parse_overrides

    values = parse_overrides(settings)
    if set(values) - {"mesh"} or not isinstance(values.get("mesh", {}), dict):
        raise UserError(f"Only the mesh's sizes, such as mesh.tensor=2, can be set here, not {' '.join(settings)}.")
    return values.get("mesh")


def generate(
    model: Annotated[str, typer.Argument(help="A run directory, a Hugging Face folder or a Hub id.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]... [mesh.AXIS=N]...", show_default=False)
    ] = None,
    file: Annotated[str | None, typer.Option(help="Prompts: one a line, or a table's column `prompt`.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="By default 64, or as many as fit.")] = None,
    beams: Annotated[int, typer.Option(help="More than 1 is beam search.")] = 1,
    length_penalty: Annotated[float, typer.Option(help="Beams' scores are over ((5 + length) / 6) ** this.")] = 0.6,
    temperature: Annotated[float | None, typer.Option(help="Above 0 samples. By default greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that add up to P.")] = None,
    seed: Annotated[int, typer.Option(help="For sampling.")] = 0,
    fill_blanks: Annotated[
        bool, typer.Option("--fill-blanks", help="T5: print each prompt with its <extra_id_N> filled.")
    ] = False,
    chat: Annotated[
        bool, typer.Option("--chat", help="Each prompt is a user's turn. With none, hold a conversation.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="With --chat: the system's turn.")] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="With --chat: plain, chatml, a .jinja file or a MODEL. By default the model's.")
    ] = None,
    special_tokens: Annotated[
        bool, typer.Option("--special-tokens", help="With --chat: those that a turn spells are tokens, not text.")
    ] = False,
    precision: Precision = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
) -> None:
    """Print the text that a model writes for each prompt.

    Without PROMPT or --file, each line of standard input is a prompt. At a terminal, --chat then holds a conversation.
    """
    from llm_jax.inference.loading import load_opened
    from llm_jax.inference.options import Options
    from llm_jax.runs.stored_model import open_model
    from llm_jax.sharding.hosts import is_leader

    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "beams": beams,
        "length_penalty": length_penalty,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
    }
    chosen = Options.parse(options)
    if chat and fill_blanks:
        raise UserError("Give either --chat or --fill-blanks, not both.")
    if not chat and (system is not None or chat_template is not None or special_tokens):
        raise UserError("--system, --chat-template and --special-tokens are for conversations. Add --chat.")
    arguments = arguments or []
    mesh = mesh_settings([argument for argument in arguments if _MESH_SETTING.match(argument)])
    given = [argument for argument in arguments if not _MESH_SETTING.match(argument)]
    converses = chat and not given and not file and _at_a_terminal()
    if converses and chosen.beams > 1:
        raise UserError("A conversation is streamed, which beam search cannot be. Leave out --beams, or give prompts.")
    placed = [] if converses else _read_prompts(given, file)
    stored = open_model(model)
    tokenizer = stored.tokenizer()
    opening: list[Any] = [] if system is None else [{"role": "system", "content": system}]
    if chat:
        from llm_jax.inference.chat import chat_encoder, encode_chats

        encoder = chat_encoder(stored.config, tokenizer, chat_template, special_tokens)
        tokenizer = encoder.tokenizer
        turns = [_Prompt("The first turn", "Hello")] if converses else placed
        conversations = [[*opening, {"role": "user", "content": turn.text}] for turn in turns]
        places = [turn.place for turn in turns]
        encode_chats(stored.config, encoder, conversations, chosen.max_new_tokens, places)  # to refuse early
    else:
        _refuse_what_cannot_fit(stored.config, tokenizer, placed, chosen.max_new_tokens)
    prompts = [prompt.text for prompt in placed]
    language_model = load_opened(stored, tokenizer, mesh, precision)
    if language_model.step is not None and is_leader():
        terminal.note(f"The weights are those of step {language_model.step:,}.")
    if converses:
        from llm_jax.cli.conversation import converse
        from llm_jax.inference.dialogue import Dialogue

        converse(Dialogue(language_model, encoder, opening, chosen), as_json)
        return
    with terminal.progress_bar() as bar:
        task = bar.add_task("Generating", total=len(prompts))

        def on_progress(done: int) -> None:
            bar.update(task, completed=done)

        if chat:
            texts = language_model.chat(
                conversations, special_tokens=special_tokens, on_progress=on_progress, **options
            )
        else:
            write = language_model.fill_blanks if fill_blanks else language_model.generate
            texts = write(prompts, on_progress=on_progress, **options)
    if is_leader():
        for prompt, text in zip(prompts, texts, strict=True):
            print(json.dumps({"prompt": prompt, "text": text}) if as_json else terminal.printable(text))


def _at_a_terminal() -> bool:
    import jax

    return sys.stdin.isatty() and jax.process_count() == 1


def _refuse_what_cannot_fit(
    config: "ModelConfig", tokenizer: "Tokenizer", prompts: list[_Prompt], max_new_tokens: int | None
) -> None:
    """Before the wait for the weights."""
    from llm_jax.inference.prompts import encode_prompts, new_tokens

    for prompt in prompts:
        try:
            (ids,) = encode_prompts(config, tokenizer, [prompt.text])
            new_tokens(config, ids, max_new_tokens)
        except UserError as error:
            raise UserError(f"{prompt.place}: {error}") from None


def _read_prompts(given: list[str], name: str | None) -> list[_Prompt]:
    import jax

    from llm_jax.data.readers.tables import is_table
    from llm_jax.data.readers.text_files import read_lines

    file = storage.path(name) if name else None
    if given and file:
        raise UserError("Give prompts either as arguments or with --file, not both.")
    if given:
        return [_Prompt(f"Prompt {number}", text) for number, text in enumerate(given, 1)]
    if file and is_table(file):
        prompts = _prompts_in_rows(file)
    elif file:
        prompts = _prompts_in_lines("".join(read_lines(file, newline="")), str(file))
    elif sys.stdin.isatty():
        prompts = []
    elif jax.process_count() > 1:
        raise UserError("Several processes do not share standard input. Give prompts as arguments or with --file.")
    else:
        try:
            prompts = _prompts_in_lines(sys.stdin.buffer.read().decode("utf-8-sig"), "Standard input")
        except UnicodeDecodeError:
            raise UserError("Standard input is not UTF-8 text. Convert it to UTF-8.") from None
    if not prompts:
        raise UserError("There is no prompt. Give some as arguments, with --file, or on standard input.")
    return prompts


def _prompts_in_rows(table: AnyPath) -> list[_Prompt]:
    """One for each row, even an empty one, so that the answers line up with the rows."""
    from llm_jax.data.readers.tables import read_rows

    prompts = []
    empty_rows = []
    for row in read_rows(table, ["prompt"]):
        texts = row.texts("prompt")
        if len(texts) != 1:
            raise row.error(f"'prompt' is a list of {len(texts)}. Give each prompt a row of its own.")
        prompts.append(_Prompt(row.place, texts[0]))
        if not texts[0].strip():
            empty_rows.append(row)
    if empty_rows:
        first = empty_rows[0].error("the prompt is empty")
        terminal.warn(f"{first}. Such rows are answered too, and there are {len(empty_rows):,}.")
    return prompts


def _prompts_in_lines(text: str, source: str) -> list[_Prompt]:
    from llm_jax.data.readers.text_files import newline_of

    newline = newline_of(io.StringIO(text, newline=""))
    lines = enumerate(io.StringIO(text, newline=newline), 1)
    return [_Prompt(f"{source}, line {number}", line.rstrip("\r\n")) for number, line in lines if line.strip()]
