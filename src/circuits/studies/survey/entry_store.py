"""Results on disk, one file for each job (see docs/formats.md)."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from circuits.errors import CircuitsError
from circuits.store import disk
from circuits.store.saved_results import SURVEY_ENTRY
from circuits.studies.survey.jobs import Job

VERSION = 1
_ROW: dict[str, Any] = {"verdict": str, "weights_sha256": str, "induction_heads": list, "heads": list, "circuit": dict}
_ROW |= {
    "accuracy": float | int,
    "route": str | None,
    "induction": float | int | None,
    "previous_token": float | int | None,
}


class Store:
    def __init__(self, folder: disk.PathLike) -> None:
        self.folder = disk.make_folder(Path(folder) / "results")

    def read(self, job: Job) -> dict[str, Any] | None:
        """None if there is no entry, or a damaged one. That of a later release is refused, and not overwritten."""
        try:
            entry = disk.read_json(path := self._path(job))
        except CircuitsError:
            return None
        if entry.get("format") != SURVEY_ENTRY or not isinstance(entry.get("version"), int):
            return None
        disk.require_version(entry, path, VERSION)
        row = entry.get("result")
        if not isinstance(row, dict) or not all(isinstance(row.get(key, ...), kind) for key, kind in _ROW.items()):
            return None
        return row

    def write(self, job: Job, row: dict[str, Any]) -> None:
        disk.write_json(
            self._path(job), {"format": SURVEY_ENTRY, "version": VERSION, "settings": asdict(job), "result": row}
        )

    def _path(self, job: Job) -> Path:
        settings = {key: value for key, value in asdict(job).items() if key != "model"}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
        readable = re.sub(r"[^A-Za-z0-9]+", "-", f"{Path(job.location).name} {job.revision or ''}").strip("-")
        return self.folder / f"{readable[-80:]}-{digest}.json"
