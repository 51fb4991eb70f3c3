"""The program that renders chat templates, in Jinja's sandbox and with the names that transformers gives them.

The sandbox keeps a template from files and code, but not from `10 ** 10 ** 10`, and nothing can interrupt that within
a process. So this runs as a process of its own, which the system holds to its limits. It imports nothing of ours.

Each line of input is a request in JSON. Each conversation in it gets a line of output: [outcome, text].
"""

import datetime
import functools
import json
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class _Rejected(Exception):
    pass


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} writes its body. The assistant's turns are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _reject(message: str) -> NoReturn:
    raise _Rejected(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _reject
    return environment.from_string(source)


def _with_reasoning_aliases(message: dict[str, Any]) -> dict[str, Any]:
    """Templates read a turn's reasoning under either of two names."""
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _render(request: dict[str, Any], messages: list[dict[str, Any]], generation_prompt: bool) -> tuple[str, str]:
    limit = request["characters"] + request["growth"] * len(str(messages))
    pieces = []
    length = 0
    try:
        now = datetime.datetime.fromisoformat(request["now"])
        for piece in _compile(request["template"]).generate(
            request["variables"],
            messages=[_with_reasoning_aliases(message) for message in messages],
            add_generation_prompt=generation_prompt,
            tools=None,
            documents=None,
            strftime_now=lambda format: now.strftime(format),
        ):
            pieces.append(piece)
            length += len(piece)
            if length > limit:
                return "broken", f"writes more than the limit of {limit:,} characters"
    except _Rejected as error:
        return "rejected", f"rejects these turns: {error!s:.500}"
    except jinja2.TemplateSyntaxError as error:
        return "broken", f"has an error in line {error.lineno}: {error!s:.500}"
    except (MemoryError, OverflowError):
        return "broken", f"needs more than the limit of {request['memory'] >> 20:,} MiB of memory"
    except RecursionError:
        return "broken", "calls itself or nests too deeply"
    except Exception as error:  # A template can raise anything.
        return "rejected", f"fails on these turns: {type(error).__name__}: {error!s:.500}"
    return "text", "".join(pieces)


def main() -> None:
    if sys.platform == "linux":  # macOS does not enforce it.
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = int(sys.argv[1])
        limit = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        request = json.loads(line)
        for messages, generation_prompt in request["conversations"]:
            signal.setitimer(signal.ITIMER_PROF, request["seconds"])
            answer = _render(request, messages, generation_prompt)
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
