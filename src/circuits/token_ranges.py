"""Sets of token ids in the form "1-63,70", as the command line takes them and as results record them."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from circuits.errors import CircuitsError, require

MAX_IDS = 2_000_000  # More than any vocabulary has. A longer list is refused before it is made.
_RANGES_IN_SENTENCE = 6


def parse_ranges(text: str) -> list[int]:
    """Return the ids of a text such as "1-63,70". A range includes both of its ends."""
    ids: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        if match is None:
            raise CircuitsError(f"--tokens takes ids and ranges of ids, such as 1-63,70, not {part[:40]!r}")
        first, last = int(match[1]), int(match[2] or match[1])
        require(first <= last, f"the range {first}-{last} of --tokens runs backwards")
        require(len(ids) + last - first < MAX_IDS, "--tokens names more ids than any vocabulary has")
        ids += range(first, last + 1)
    return ids


def format_ranges(ids: Iterable[int]) -> str:
    """Return distinct ids as "1-63,70", in ascending order."""
    ranges = []
    # Within a run of consecutive ids, an id and its index differ by a constant.
    for _, run in groupby(enumerate(sorted(map(int, ids))), key=lambda pair: pair[1] - pair[0]):
        first, *others = (token for _, token in run)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    return ",".join(ranges)


def shorten_ranges(text: str) -> str:
    """Return the first few ranges and the last one, for a sentence."""
    ranges = text.split(",")
    if len(ranges) > _RANGES_IN_SENTENCE:
        ranges[_RANGES_IN_SENTENCE - 1 : -1] = ["..."]
    return ",".join(ranges)


def describe_probes(provenance: Mapping[str, Any]) -> str:
    """Return words such as "on the ids 1-63" for ids and lengths that were given or narrowed, or else ""."""
    limits = []
    if "probe_tokens" in provenance:
        limits.append(f"on the ids {shorten_ranges(provenance['probe_tokens'])}")
    if "probe_context" in provenance:
        limits.append(f"in sequences of at most {provenance['probe_context']:,} tokens")
    return ", ".join(limits)


def ranges_in_python(text: str) -> str:
    """Return ranges as a Python list: "1-63,70" gives "[*range(1, 64), 70]"."""
    items = re.sub(r"(\d+)-(\d+)", lambda match: f"*range({match[1]},{int(match[2]) + 1})", text)
    return f"[{items.replace(',', ', ')}]"
