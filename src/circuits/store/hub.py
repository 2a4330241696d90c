"""Finding a model, in a folder or on the Hugging Face hub, without torch."""

from dataclasses import dataclass
from pathlib import Path

from circuits.errors import CircuitsError, one_line, require
from circuits.store import disk

CONFIG = "config.json"
ADAPTER = "adapter_config.json"
# In the order in which transformers looks for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_PATIENCE = 10  # Seconds.
_PATIENCE_IF_CACHED = 2
_NOT_THERE = (403, 404)  # Mirrors answer 403 for a file that they lack.
_MOST_ADAPTERS = 8
_FORBIDDEN = (
    "the hub refuses access (HTTP 403): check that your token may read it (`hf auth login`), and that no proxy or "
    "mirror blocks it"
)


class _NotTheHub(OSError):
    """Something answered in the hub's place."""


@dataclass(frozen=True)
class Source:
    """A model's or an adapter's files, in a folder or in the hub's cache. `hub_trouble` is why the hub gave none."""

    name: str
    revision: str | None
    folder: Path
    commit: str | None = None
    hub_trouble: str | None = None

    @property
    def cached_only(self) -> bool:
        return self.hub_trouble is not None

    def has(self, file: str) -> bool:
        return self._refusal(file) is None

    def fetch(self, file: str) -> bool:
        """Puts the file into `folder`, if there is one."""
        if self.has(file) and not (self.folder / file).exists():
            from huggingface_hub import hf_hub_download

            hf_hub_download(self.name, file, revision=self.revision)
        return (self.folder / file).exists()

    def require_one_of(self, names: tuple[str, ...]) -> None:
        """Refuses a source that has none of these files of weights, and says whether the hub is the cause."""
        statuses = []
        for file in names:
            if (status := self._refusal(file)) is None:
                return
            statuses.append(status)
        require(not self.cached_only, f"cannot get {self.name}: its weights are not cached, and {self.hub_trouble}")
        require(403 not in statuses, f"cannot get the weights of {self.name}: {_FORBIDDEN}")
        raise CircuitsError(f"cannot load {self.name}: it has no {names[0]}")

    def base_and_adapters(self) -> tuple["Source", list["Source"]]:
        """The source of the weights, and the adapters to apply to them in order. One folder can be both."""
        source, adapters = self, list[Source]()
        while source.fetch(ADAPTER):
            adapters.insert(0, source)
            config = disk.read_json(source.folder / ADAPTER)
            name = config.get("base_model_name_or_path")
            # As in transformers, a folder's own weights are its base, and a repository's are if it names itself.
            own_base = source.commit is None or name == source.name
            if own_base and source.has(CONFIG) and any(map(source.has, WEIGHTS)):
                break
            require(isinstance(name, str) and name, f"the adapter {source.name} does not name its base model")
            require(len(adapters) <= _MOST_ADAPTERS, f"the adapter {self.name} leads only to other adapters")
            try:
                source = locate(str(name), config.get("revision"))
            except CircuitsError as error:
                raise CircuitsError(f"{source.name} is an adapter, and needs its base model: {error}") from error
        return source, adapters

    def _refusal(self, file: str) -> int | None:
        """None if the file is there, and else the HTTP status that says so."""
        if (self.folder / file).exists():
            return None
        if self.commit is None or self.cached_only:
            return 404
        try:
            _ask(self.name, file, self.revision, _PATIENCE)
        except _network_errors() as error:
            if _is_gated(error) or _status(error) not in _NOT_THERE:
                raise CircuitsError(f"cannot get {self.name}: {trouble(error)}") from error
            return _status(error)
        return None


def locate(name: str, revision: str | None = None) -> Source:
    """A folder, or a repository whose config is then cached. If the hub fails, what is cached already will do."""
    folder = Path(name)
    if name and folder.exists():
        require(folder.is_dir(), f"{name} is a file: give the folder that holds the model")
        require(revision is None, f"{name} is a folder, which has no revision {revision!r}")
        has_config = any((folder / file).is_file() for file in (CONFIG, ADAPTER))
        require(has_config, f"{name} holds no model: it has no config.json")
        return Source(name, None, folder)

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        kept = [try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, ADAPTER)]
    except errors.HFValidationError as error:
        raise CircuitsError(f"{name!r} is neither a folder nor a model on the Hugging Face hub") from error
    cached = [Path(path).parent for path in kept if isinstance(path, str)]
    for file in (CONFIG, ADAPTER):
        try:
            _ask(name, file, revision, _PATIENCE_IF_CACHED if cached else _PATIENCE)
            snapshot = Path(hf_hub_download(name, file, revision=revision)).parent
            return Source(name, revision, snapshot, snapshot.name)
        except errors.RevisionNotFoundError as error:
            raise CircuitsError(f"{name} has no revision {revision!r}") from error
        except _network_errors() as error:
            failure = error
            if _is_gated(error) or _status(error) not in _NOT_THERE:
                break
    if cached:
        return Source(name, revision, cached[0], cached[0].name, trouble(failure))
    wanted = name if revision is None else f"{name} at revision {revision!r}"
    if _status(failure) in (401, 403, 404) and not _is_gated(failure):
        raise CircuitsError(f"cannot find {wanted}: it is no folder, and {trouble(failure)}") from failure
    raise CircuitsError(f"cannot get {wanted}: it is no folder, it is not cached, and {trouble(failure)}") from failure


def cached_revisions(name: str) -> list[str]:
    """The commits of a repository whose weights are in the cache; failing those, whose config is."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "snapshots")
    with_config = sorted(path.parent for path in snapshots.glob(f"*/{CONFIG}"))
    with_weights = [snapshot for snapshot in with_config if any((snapshot / file).exists() for file in WEIGHTS)]
    return [snapshot.name for snapshot in with_weights or with_config]


def trouble(error: BaseException) -> str:
    """What went wrong with the hub and what to do, if the hub is behind the error; else the error's first line."""
    status, causes = _status(error), " ".join(type(cause).__name__ for cause in _chain(error))
    if _is_gated(error):
        return "the model is gated: accept its terms on its page of the hub, then run `hf auth login`"
    if status == 401 and "Invalid credentials" in str(error):
        return "the hub rejects your token (HTTP 401): run `hf auth login` again, or unset HF_TOKEN"
    if status == 401:
        return "the hub shows no such model (HTTP 401): check the name, and if it is private run `hf auth login`"
    if status == 403:
        return _FORBIDDEN
    if status == 404:
        return "the hub offers no such model (HTTP 404): check the name"
    if status == 429:
        return "the hub is limiting requests (HTTP 429): wait a few minutes, or run `hf auth login`"
    if status and status >= 500:
        return f"the hub has a fault of its own (HTTP {status}): try again later"
    if "_NotTheHub" in causes or "FileMetadataError" in causes:
        return "a login page or a proxy answers in place of the hub: sign in to the network, or check HF_ENDPOINT"
    if "OfflineModeIsEnabled" in causes:
        return "offline mode is on (HF_HUB_OFFLINE)"
    if any(word in causes for word in ("Connect", "Timeout", "Proxy", "LocalEntryNotFound")):
        return "the hub cannot be reached: check the network"
    return one_line(error)


def _ask(name: str, file: str, revision: str | None, patience: float) -> None:
    """Asks once whether the hub has a file. A download would go on trying for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=patience).commit_hash is None:
        raise _NotTheHub


def _network_errors() -> tuple[type[Exception], ...]:
    """What a request to the hub can raise. Its own errors derive from those of its HTTP library."""
    from huggingface_hub import errors

    return (OSError, *errors.HfHubHTTPError.__bases__)


def _is_gated(error: BaseException) -> bool:
    from huggingface_hub import errors

    return any(isinstance(cause, errors.GatedRepoError) for cause in _chain(error))


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__cause__)]


def _status(error: BaseException) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _chain(error))
    return next((response.status_code for response in responses if response is not None), None)
