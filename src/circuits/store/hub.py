"""Finding a model, in a folder or on the Hugging Face hub, without torch."""

from dataclasses import dataclass
from pathlib import Path

from circuits.errors import CircuitsError, one_line, require
from circuits.store import files

CONFIG, ADAPTER = "config.json", "adapter_config.json"
_PATIENCE, _PATIENCE_IF_CACHED = 10, 2  # Seconds.


@dataclass(frozen=True)
class Source:
    """`file` is the model's config, or an adapter's. With `cached_only`, the hub did not answer."""

    name: str
    revision: str | None
    file: Path
    commit: str | None = None
    cached_only: bool = False

    def has(self, name: str) -> bool:
        if self.commit is None or self.cached_only or (self.file.parent / name).exists():
            return (self.file.parent / name).exists()
        try:
            _ask(self.name, name, self.revision, _PATIENCE)
        except Exception as error:
            if _status(error) not in (403, 404):
                raise
            return False
        return True

    def fetch(self, name: str) -> bool:
        """Puts the file beside `file`, if there is one."""
        if self.has(name) and not (self.file.parent / name).exists():
            from huggingface_hub import hf_hub_download

            hf_hub_download(self.name, name, revision=self.revision)
        return (self.file.parent / name).exists()

    def base(self) -> "Source":
        """The model that an adapter was trained on; any other source itself."""
        if self.file.name != ADAPTER:
            return self
        config = files.read_json(self.file)
        name = config.get("base_model_name_or_path")
        require(isinstance(name, str) and name, f"the adapter {self.name} does not name its base model")
        try:
            base = locate(str(name), config.get("revision"))
        except CircuitsError as error:
            raise CircuitsError(f"{self.name} is an adapter, and needs its base model: {error}") from error
        require(base.file.name == CONFIG, f"the base of the adapter {self.name} is itself an adapter: merge that first")
        return base


def locate(name: str, revision: str | None = None) -> Source:
    folder = Path(name)
    if name and folder.exists():
        require(folder.is_dir(), f"{name} is a file: give the folder that holds the model")
        require(revision is None, f"{name} is a folder, which has no revision {revision!r}")
        found = [folder / file for file in (CONFIG, ADAPTER) if (folder / file).is_file()]
        require(found, f"{name} holds no model: it has no config.json")
        return Source(name, None, found[0])

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        kept = [try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, ADAPTER)]
    except errors.HFValidationError as error:
        raise CircuitsError(f"{name!r} is neither a folder nor a model on the Hugging Face hub") from error
    cached = [Path(path) for path in kept if isinstance(path, str)]
    for file in (CONFIG, ADAPTER):
        try:
            _ask(name, file, revision, _PATIENCE_IF_CACHED if cached else _PATIENCE)
            path = Path(hf_hub_download(name, file, revision=revision))
            return Source(name, revision, path, path.parent.name)
        except errors.RevisionNotFoundError as error:
            raise CircuitsError(f"{name} has no revision {revision!r}") from error
        except Exception as error:
            failure = error
            if _status(error) not in (403, 404) or isinstance(error, errors.GatedRepoError):
                break
    if cached:
        return Source(name, revision, cached[0], cached[0].parent.name, cached_only=True)
    if isinstance(failure, errors.GatedRepoError):
        raise CircuitsError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from failure
    wanted, status = name if revision is None else f"{name} at revision {revision!r}", _status(failure)
    if status in (401, 403, 404):
        raise CircuitsError(
            f"cannot find {wanted}: it is no folder, and the Hugging Face hub does not offer it (HTTP {status})"
        ) from failure
    raise CircuitsError(f"cannot get {wanted}: it is no folder, it is not cached, and {trouble(failure)}") from failure


def trouble(error: BaseException) -> str:
    """What went wrong with the hub, if that is behind the error; else the error's own first line."""
    causes = [type(cause).__name__ for cause in _chain(error)]
    if (status := _status(error)) == 429:
        return "the hub is limiting requests (HTTP 429): wait a few minutes, or run `hf auth login`"
    if status and status >= 500:
        return f"the hub has a fault of its own (HTTP {status}): try again later"
    if "OfflineModeIsEnabled" in causes:
        return "offline mode is on (HF_HUB_OFFLINE)"
    if any(word in cause for cause in causes for word in ("Connect", "Timeout", "Proxy", "LocalEntryNotFound")):
        return "the hub cannot be reached"
    return one_line(error)


def _ask(name: str, file: str, revision: str | None, patience: float) -> None:
    """One request. A download would go on trying for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=patience)


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__cause__)]


def _status(error: BaseException) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _chain(error))
    return next((response.status_code for response in responses if response is not None), None)
