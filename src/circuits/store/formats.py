"""The name and the current version of each JSON format that this package stores (see docs/formats.md).

Every stored JSON file starts with the keys "format" and "version".
"""

from dataclasses import dataclass
from typing import Any

from circuits import results
from circuits.errors import require
from circuits.store.disk import PathLike


@dataclass(frozen=True)
class Format:
    """A stored format, with the version that is written. Versions count from 1, and all earlier ones are read."""

    name: str
    version: int

    def header(self) -> dict[str, Any]:
        """Return the keys that a file in this format starts with."""
        return {"format": self.name, "version": self.version}

    def matches(self, document: dict[str, Any]) -> bool:
        """Return whether a JSON document says that it is in this format, of whatever version."""
        return document.get("format") == self.name

    def require_readable(self, document: dict[str, Any], path: PathLike) -> None:
        """Refuse the document from `path` if it is in another format, or of a version that is not known."""
        require(self.matches(document), f"{path} is not in the format {self.name!r}")
        version = document.get("version")
        require(
            isinstance(version, int) and 1 <= version <= self.version,
            f"{path} has format version {version!r}, and this release reads up to {self.version}: "
            "upgrade induction-circuits",
        )


RESULT = Format(results.FORMAT, results.VERSION)
MODEL = Format("induction-circuits/model", version=3)
TRAINING_HISTORY = Format("induction-circuits/training", version=1)
SURVEY_ENTRY = Format("induction-circuits/survey-entry", version=1)
