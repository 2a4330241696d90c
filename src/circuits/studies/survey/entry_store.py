"""The stored results of a survey, from which an interrupted survey resumes (see docs/formats.md).

Each model's row of the survey is stored in a JSON file of its own, called an entry. The file's name holds a hash of
the job (the model's files and all settings), so a row is reused only for exactly the job that made it.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from circuits.errors import CircuitsError
from circuits.store import disk, formats
from circuits.store.upgrades import upgrade
from circuits.studies.survey.jobs import Job

# The keys that a stored row must have, and their types. Any other row is damaged.
_ROW_TYPES: dict[str, Any] = {
    "verdict": str,
    "route": str | None,
    "accuracy": float | int,
    "induction": float | int | None,
    "previous_token": float | int | None,
    "induction_heads": list,
    "weights_sha256": str,
    "heads": list,
    "circuit": dict,
}
_TASK_ROW_TYPES: dict[str, Any] = {
    "metric_name": str,
    "metric": float | int | None,
    "corrupt_metric": float | int | None,
    "does_task": bool,
    "effects": list,
    "task_sha256": str,
}
_HASH_LENGTH = 16  # Hexadecimal digits of the job's hash in a file's name.
_MAX_NAME_LENGTH = 80  # Characters of the model's name in it, well within what file systems allow.


class EntryStore:
    """The entries in the subfolder `results` of a survey's folder."""

    def __init__(self, folder: disk.PathLike) -> None:
        self.folder = disk.make_folder(Path(folder) / "results")

    def read(self, job: Job) -> dict[str, Any] | None:
        """Return the job's stored row, or None if its entry is missing or damaged.

        An entry of a later release raises an error, so that it is not overwritten.
        """
        path = self._path(job)
        try:
            entry = disk.read_json(path)
        except CircuitsError:
            return None
        if not formats.SURVEY_ENTRY.matches(entry) or not isinstance(entry.get("version"), int):
            return None
        formats.SURVEY_ENTRY.require_readable(entry, path)
        try:
            row = upgrade(entry)["result"]  # An earlier release's entry is converted to the current format.
        except (LookupError, TypeError):
            return None
        types = _ROW_TYPES if job.task is None else _ROW_TYPES | _TASK_ROW_TYPES
        return row if _is_intact(row, types) else None

    def write(self, job: Job, row: dict[str, Any]) -> None:
        """Store the job's row, together with the job's settings."""
        disk.write_json(self._path(job), formats.SURVEY_ENTRY.header() | {"settings": job.settings(), "result": row})

    def _path(self, job: Job) -> Path:
        """Return the path of the job's entry: a readable form of the model's name, and then the job's hash."""
        settings = job.settings()
        del settings["model"]  # "run" and "./run" are one model. The job's `location` identifies it.
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        name = Path(job.location).name
        if job.revision:
            name += f" {job.revision}"
        name = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")
        return self.folder / f"{name[-_MAX_NAME_LENGTH:]}-{digest[:_HASH_LENGTH]}.json"


def _is_intact(row: Any, types: dict[str, Any]) -> bool:
    if not isinstance(row, dict):
        return False
    return all(key in row and isinstance(row[key], expected_type) for key, expected_type in types.items())
