"""The loops over experts and their tiles, whose lengths depend on the tokens and so are not in a compiled program."""

import re

from llm_jax.training.estimates.experts import tiling
from llm_jax.training.estimates.workload import Share

_SCOPE = re.compile(r'op_name="(?P<path>[^"]*)/(?P<loop>each_expert|each_tile)/while"')


def at_an_even_load(hlo: str, share: Share) -> str:
    """The program, with a trip count written on each of those loops as XLA writes it on others."""
    tilings = {stack.name: tiling(share, stack) for stack in share.stacks if stack.sparse_layers}

    def with_trip_count(line: str) -> str:
        scope = _SCOPE.search(line) if " while(" in line else None
        if not scope:
            return line
        own = tilings["encoder" if re.search(r"\bencoder\b", scope["path"]) else "decoder"]
        trips = own.experts if scope["loop"] == "each_expert" else own.tiles
        return f'{line}, "known_trip_count":{{"n":"{trips}"}}'

    return "\n".join(map(with_trip_count, hlo.splitlines())) if tilings else hlo
