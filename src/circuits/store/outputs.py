"""Where a result may be written: never over an input or a model, nor under the name of another format."""

import re
from collections.abc import Iterable
from pathlib import Path

from circuits.errors import require
from circuits.store import files

PAGES, TABLES, IMAGES = (".html", ".htm"), (".csv", ".tsv"), (".pdf", ".svg", ".png", ".jpg", ".jpeg", ".webp")
_FORMATS = (
    *PAGES,
    *TABLES,
    *IMAGES,
    ".json",
    ".xlsx",
    ".xls",
    ".parquet",
    ".eps",
    ".ps",
    ".gif",
    ".tif",
    ".tiff",
    ".docx",
)
_MANIFESTS = ("config.json", "circuits.json", "adapter_config.json")
_OF_A_MODEL = re.compile(
    r".*\.(safetensors|bin|pt|model|tiktoken|jinja|index\.json)|merges\.txt|vocab\..*|"
    r"(.*config|circuits|training|tokenizer|special_tokens_map|added_tokens|chat_template)\.json",
    re.IGNORECASE,
)


def check(path: files.PathLike, *suffixes: str) -> None:
    """A suffix that names no known format is taken for the first of `suffixes`."""
    path = Path(path)
    for own in (path, path.resolve()):
        in_a_model = any((own.parent / name).is_file() for name in _MANIFESTS)
        require(not (in_a_model and _OF_A_MODEL.fullmatch(own.name)), f"cannot write {path}: it is a model's own file")
    suffix = path.suffix.lower()
    require(
        suffix in suffixes or suffix not in _FORMATS, f"cannot write {path}: its name must end in {', '.join(suffixes)}"
    )
    files.check_writable(path)


def require_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> list[str]:
    """An input that is a folder stands for the files that are in it now. Gives a warning for each that is added."""
    read, written = [path.resolve() for path in inputs], set[Path]()
    for path in outputs:
        own = path.resolve()
        clash = own.exists() and any(one.exists() and (own.samefile(one) or own.is_relative_to(one)) for one in read)
        require(
            not clash and own not in {*read, *written}, f"cannot write {path}: this command already reads or writes it"
        )
        written.add(own)
    inside = (path for path in written if any(path.is_relative_to(one) for one in read))
    return [f"{path} is inside a folder that was read, and the next run would read it as text" for path in inside]
