"""Where a result may be written.

An existing file is replaced only if it is an earlier output of the same kind, or if the caller asks to overwrite it.
An input, a model's own file and a read-only file are never replaced.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from circuits.errors import require
from circuits.store import disk


@dataclass(frozen=True)
class Kind:
    """A kind of output. `mark` matches the opening bytes of one that this package wrote; an image has no mark."""

    noun: str
    suffixes: tuple[str, ...]
    mark: re.Pattern[bytes] | None = None


# The header of each command's table, whole: a copy to which the user has added a column is theirs.
_EFFECT_COLUMNS = "effect,low,high,recovered,recovered_low,recovered_high"
_HEADERS = (
    r"head,label,previous_token,previous_token_low,[\w,]+,offset,out_of_reach",
    rf"(head|layer,position|intervention),{_EFFECT_COLUMNS}(,estimate)?",
    "sender,receiver,into,score",
    "section,name,measure,unit,a,b,change,low,high,clear,paired,a_head,b_head",
    "document,window,position,token,token_id,kind,distance,match,source,loss,effect,random_effect,attention",
    r"head,induction,induction_low,[\w,]+,matches(,attention_at_\d+)*",
    "head,induction,match_length,loose,loose_space,loose_pairs,prefers",
    r"length,distance,sequences,accuracy,accuracy_low,accuracy_high(,L\d+H\d+)+",
    r"length,projection_flops,core_flops,[\w,]+,activation_bytes_per_layer",
    r"model,revision,verdict,route,accuracy,[\w,]+,same_weights_as,error",
)
_ANY_HEADER = "|".join(_HEADERS)
_ANY_HEADER += "|" + _ANY_HEADER.replace(",", r"\t")

PAGE_MARK = '<link rel="icon" href="data:,">'
_PAGE_TITLE = "<title>(circuits</title>|Circuit: |Induction circuit report: )"
GRAPH_MARK = {"written_by": "induction-circuits"}

TABLE = Kind("table", (".csv", ".tsv"), re.compile(rf"({_ANY_HEADER})\r?\n".encode()))
PAGE = Kind(
    "page",
    (".html", ".htm"),
    re.compile(rf"<!doctype html>(?=.{{,600}}{_PAGE_TITLE})(?=.{{,600}}{PAGE_MARK})".encode(), re.DOTALL),
)
RESULT = Kind("result", (".json",), re.compile(rb'\s*\{\s*"format":\s*"induction-circuits/result"'))
TRAINING_HISTORY = Kind("history", (".json",), re.compile(rb'\s*\{\s*"format":\s*"induction-circuits/training"'))
GRAPH = Kind("graph file", (".json",), re.compile(rb'\{"written_by": "induction-circuits"'))
IMAGE = Kind("image", (".pdf", ".svg", ".png", ".jpg", ".jpeg", ".webp"))

_ANY_STORED_JSON_OR_FIGURE = re.compile(rb'\s*\{\s*"format":\s*"induction-circuits/|<svg class="main-svg"')
_OPENING_BYTES = 200_000  # The longest header lists every head of a model.
_OTHER_FORMATS = (".xlsx", ".xls", ".parquet", ".eps", ".ps", ".gif", ".tif", ".tiff", ".docx", ".gz", ".zip", ".jsonl")
_FORMATS = (*PAGE.suffixes, *TABLE.suffixes, *IMAGE.suffixes, *RESULT.suffixes, *_OTHER_FORMATS)
_MANIFESTS = ("config.json", "circuits.json", "adapter_config.json")
_MODEL_FILE = re.compile(
    r".*\.(safetensors|bin|pt|model|tiktoken|jinja|index\.json)|merges\.txt|vocab\..*|"
    r"(.*config|circuits|training|tokenizer|special_tokens_map|added_tokens|chat_template)\.json",
    re.IGNORECASE,
)


def check(path: disk.PathLike, kind: Kind, overwrite: bool = False, also: tuple[str, ...] = ()) -> None:
    """Refuses a path that cannot take an output of this kind.

    A suffix that names no known format is accepted. The refusal of another `also` lists these suffixes.
    """
    path = Path(path)
    for place in (path, path.resolve()):
        in_a_model = any((place.parent / name).is_file() for name in _MANIFESTS)
        require(
            not (in_a_model and _MODEL_FILE.fullmatch(place.name)), f"cannot write {path}: it is a model's own file"
        )
    suffix = path.suffix.lower()
    require(
        suffix in kind.suffixes or suffix not in _FORMATS,
        f"cannot write {path}: its name must end in {', '.join(kind.suffixes + also)}",
    )
    disk.check_writable(path)
    require_replaceable(path, kind, overwrite)


def require_replaceable(path: Path, kind: Kind, overwrite: bool) -> None:
    """Refuses to replace a file that is no earlier output of this kind, unless `overwrite` is given."""
    if overwrite or not path.exists():
        return
    require(
        is_earlier_output(path, kind),
        f"{path} exists, and is no {kind.noun} that circuits wrote: choose another name, or pass --overwrite "
        "(overwrite=True)",
    )


def is_earlier_output(path: Path, kind: Kind) -> bool:
    """Whether the file has this kind's suffix and mark. An empty one holds nothing that could be lost."""
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    if path.resolve().suffix.lower() not in kind.suffixes:
        return False
    return kind.mark is None or bool(kind.mark.match(_opening(path)))


def is_ours(path: Path) -> bool:
    """Whether this package wrote the file, whatever it is called."""
    opening = _opening(path)
    marks = (TABLE.mark, PAGE.mark, GRAPH.mark, _ANY_STORED_JSON_OR_FIGURE)
    return any(mark and mark.match(opening) for mark in marks)


def require_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuses an output that is also an input, or another output. A folder stands for the user's files in it."""
    read = [path.resolve() for path in inputs]
    taken = set(read)
    for path in outputs:
        target = path.resolve()
        require(
            target not in taken and not any(_is_read(target, source) for source in read),
            f"cannot write {path}: this command already reads or writes it",
        )
        taken.add(target)


def _is_read(target: Path, source: Path) -> bool:
    if not (target.is_file() and source.exists()):
        return False
    if source.is_dir():
        return target.is_relative_to(source) and not is_ours(target) and not is_earlier_output(target, IMAGE)
    return target.samefile(source)


def _opening(path: Path) -> bytes:
    if not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as file:
        return file.read(_OPENING_BYTES)
