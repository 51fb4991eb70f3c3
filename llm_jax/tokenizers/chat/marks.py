"""Marks that are put in a conversation, to be found again in what a template makes of it.

They are digits, which come through a change of case, `tojson` and escaping. They start at random, so no text has one.
"""

import re
import secrets

_START = str(secrets.randbelow(9 * 10**19) + 10**19)

CONTENT_START, CONTENT_END, SPECIAL_TOKEN = "1", "2", "3"


def mark(kind: str, number: int) -> str:
    return f"{_START}{kind}{number:08}"


def pattern(*kinds: str) -> re.Pattern[str]:
    """Its groups are the kind and the number."""
    return re.compile(f"{_START}([{''.join(kinds)}])([0-9]{{8}})")
