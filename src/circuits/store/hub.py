"""Finding a model's files, in a local folder or on the Hugging Face hub, and explaining why the hub failed.

When the hub cannot be reached, the files in its local cache are used. This module does not import torch, and imports
huggingface_hub only where it is needed, so that commands start quickly.
"""

from dataclasses import dataclass
from pathlib import Path

from circuits.errors import CircuitsError, one_line, require
from circuits.store import disk

CONFIG = "config.json"
ADAPTER = "adapter_config.json"  # The config of a peft adapter, such as a LoRA.
# The files that hold or index a model's weights, in the order in which transformers looks for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

_TIMEOUT = 10  # Seconds to wait for an answer from the hub.
_TIMEOUT_IF_CACHED = 2  # Seconds. There is less reason to wait when the cache can serve instead.
_MISSING_FILE_STATUSES = (403, 404)  # Mirrors answer 403 for a file that they lack.
_MAX_ADAPTERS = 8  # An adapter's base can be another adapter. This limit ends a chain that loops.
_FORBIDDEN_MESSAGE = (
    "the hub refuses access (HTTP 403): check that your token may read it (`hf auth login`), and that no proxy or "
    "mirror blocks it"
)


class _NotTheHub(OSError):
    """Another server, such as a proxy or a network's login page, answered in place of the hub."""


@dataclass(frozen=True)
class Source:
    """Where the files of a model or a peft adapter are.

    Attributes:
        name: The local folder or the hub's repository, as it was given.
        revision: The branch, tag or commit that was asked for, if any.
        folder: The local folder, or the repository's snapshot in the cache, which lacks files not yet fetched.
        commit: The snapshot's commit. None for a local folder.
        hub_failure: Why the hub could not be used, if it could not.
    """

    name: str
    revision: str | None
    folder: Path
    commit: str | None = None
    hub_failure: str | None = None

    @property
    def cached_only(self) -> bool:
        """Whether the hub failed, so that only files in the cache can be used."""
        return self.hub_failure is not None

    def has(self, file: str) -> bool:
        """Return whether the file is in `folder` or can be downloaded."""
        return self._status_if_missing(file) is None

    def fetch(self, file: str) -> bool:
        """Download the file into `folder` if that is needed and possible, and return whether it is there now."""
        if self.has(file) and not (self.folder / file).exists():
            from huggingface_hub import hf_hub_download

            hf_hub_download(self.name, file, revision=self.revision)
        return (self.folder / file).exists()

    def require_one_of(self, weight_files: tuple[str, ...]) -> None:
        """Refuse a source that has none of these files of weights, and say whether the hub is the cause."""
        statuses = []
        for file in weight_files:
            status = self._status_if_missing(file)
            if status is None:
                return
            statuses.append(status)
        require(not self.cached_only, f"cannot get {self.name}: its weights are not cached, and {self.hub_failure}")
        require(403 not in statuses, f"cannot get the weights of {self.name}: {_FORBIDDEN_MESSAGE}")
        raise CircuitsError(f"cannot load {self.name}: it has no {weight_files[0]}")

    def base_and_adapters(self) -> tuple["Source", list["Source"]]:
        """Return the source of the base model's weights, and the adapters to apply to them, in order.

        A plain model is its own base and has no adapters. One folder can hold both a base and an adapter.
        """
        source = self
        adapters: list[Source] = []
        while source.fetch(ADAPTER):
            adapters.insert(0, source)
            config = disk.read_json(source.folder / ADAPTER)
            base_name = config.get("base_model_name_or_path")
            # As in transformers, a model in the adapter's own local folder is its base. A model in the adapter's own
            # repository is its base only if the adapter's config names that repository.
            is_local = source.commit is None
            may_hold_base = is_local or base_name == source.name
            if may_hold_base and source.has(CONFIG) and any(source.has(file) for file in WEIGHTS):
                break
            require(isinstance(base_name, str) and base_name, f"the adapter {source.name} does not name its base model")
            require(len(adapters) <= _MAX_ADAPTERS, f"the adapter {self.name} leads only to other adapters")
            try:
                source = locate(str(base_name), config.get("revision"))
            except CircuitsError as error:
                raise CircuitsError(f"{source.name} is an adapter, and needs its base model: {error}") from error
        return source, adapters

    def _status_if_missing(self, file: str) -> int | None:
        """Return None if the file exists, or else the hub's HTTP status. A local or cached-only source gives 404."""
        if (self.folder / file).exists():
            return None
        if self.commit is None or self.cached_only:
            return 404
        try:
            _require_file_on_hub(self.name, file, self.revision, _TIMEOUT)
        except _network_errors() as error:
            if not _means_missing_file(error):
                raise CircuitsError(f"cannot get {self.name}: {explain_error(error)}") from error
            return _http_status(error)
        return None


def locate(name: str, revision: str | None = None) -> Source:
    """Find a model or an adapter: in the local folder `name` if that exists, and otherwise on the hub."""
    if name and Path(name).exists():
        return _locate_folder(name, revision)
    return _locate_repository(name, revision)


def _locate_folder(name: str, revision: str | None) -> Source:
    folder = Path(name)
    require(folder.is_dir(), f"{name} is a file: give the folder that holds the model")
    require(revision is None, f"{name} is a folder, which has no revision {revision!r}")
    has_config = (folder / CONFIG).is_file() or (folder / ADAPTER).is_file()
    require(has_config, f"{name} holds no model: it has no config.json")
    return Source(name, revision=None, folder=folder)


def _locate_repository(name: str, revision: str | None) -> Source:
    """Download a repository's config into the cache. If the hub fails, use what is cached already."""
    from huggingface_hub import errors, hf_hub_download

    cached = _cached_snapshot(name, revision)
    timeout = _TIMEOUT if cached is None else _TIMEOUT_IF_CACHED
    for file in (CONFIG, ADAPTER):
        try:
            _require_file_on_hub(name, file, revision, timeout)
            snapshot = Path(hf_hub_download(name, file, revision=revision)).parent
            return Source(name, revision, snapshot, commit=snapshot.name)
        except errors.RevisionNotFoundError as error:
            raise CircuitsError(f"{name} has no revision {revision!r}") from error
        except _network_errors() as error:
            failure = error
            if not _means_missing_file(error):
                break

    reason = explain_error(failure)
    if cached is not None:
        return Source(name, revision, cached, commit=cached.name, hub_failure=reason)
    requested = name if revision is None else f"{name} at revision {revision!r}"
    if _http_status(failure) in (401, 403, 404) and not _is_gated(failure):
        raise CircuitsError(f"cannot find {requested}: it is no folder, and {reason}") from failure
    raise CircuitsError(f"cannot get {requested}: it is no folder, it is not cached, and {reason}") from failure


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the cache's folder for this revision of a repository, if it holds a model's or an adapter's config."""
    from huggingface_hub import errors, try_to_load_from_cache

    for file in (CONFIG, ADAPTER):
        try:
            path = try_to_load_from_cache(name, file, revision=revision)
        except errors.HFValidationError as error:
            raise CircuitsError(f"{name!r} is neither a folder nor a model on the Hugging Face hub") from error
        if isinstance(path, str):
            return Path(path).parent
    return None


def cached_revisions(name: str) -> list[str]:
    """Return a repository's commits whose weights are cached or, if there are none, those whose config is."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "snapshots")
    with_config = sorted(path.parent for path in snapshots.glob(f"*/{CONFIG}"))
    with_weights = [snapshot for snapshot in with_config if any((snapshot / file).exists() for file in WEIGHTS)]
    if with_weights:
        return [snapshot.name for snapshot in with_weights]
    return [snapshot.name for snapshot in with_config]


def explain_error(error: BaseException) -> str:
    """Say what went wrong with the hub and what to do. For an error with another cause, give its own message."""
    if _is_gated(error):
        return "the model is gated: accept its terms on its page of the hub, then run `hf auth login`"

    status = _http_status(error)
    if status == 401 and "Invalid credentials" in str(error):
        return "the hub rejects your token (HTTP 401): run `hf auth login` again, or unset HF_TOKEN"
    if status == 401:
        return "the hub shows no such model (HTTP 401): check the name, and if it is private run `hf auth login`"
    if status == 403:
        return _FORBIDDEN_MESSAGE
    if status == 404:
        return "the hub offers no such model (HTTP 404): check the name"
    if status == 429:
        return "the hub is limiting requests (HTTP 429): wait a few minutes, or run `hf auth login`"
    if status is not None and status >= 500:
        return f"the hub has a fault of its own (HTTP {status}): try again later"

    class_names = " ".join(type(cause).__name__ for cause in _error_and_causes(error))
    if _NotTheHub.__name__ in class_names or "FileMetadataError" in class_names:
        return "a login page or a proxy answers in place of the hub: sign in to the network, or check HF_ENDPOINT"
    if "OfflineModeIsEnabled" in class_names:
        return "offline mode is on (HF_HUB_OFFLINE)"
    if any(word in class_names for word in ("Connect", "Timeout", "Proxy", "LocalEntryNotFound")):
        return "the hub cannot be reached: check the network"
    return one_line(error)


def _require_file_on_hub(name: str, file: str, revision: str | None, timeout: float) -> None:
    """Ask the hub once for a file's metadata, and raise if that fails. A download would retry for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    metadata = get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=timeout)
    if metadata.commit_hash is None:
        raise _NotTheHub


def _network_errors() -> tuple[type[Exception], ...]:
    """Return the exceptions that a request can raise. The hub's own derive from those of its HTTP library."""
    from huggingface_hub import errors

    return (OSError, *errors.HfHubHTTPError.__bases__)


def _means_missing_file(error: BaseException) -> bool:
    """Return whether a request failed only because the repository lacks that file."""
    return not _is_gated(error) and _http_status(error) in _MISSING_FILE_STATUSES


def _is_gated(error: BaseException) -> bool:
    """Return whether a request failed because the model's terms have not been accepted."""
    from huggingface_hub import errors

    return any(isinstance(cause, errors.GatedRepoError) for cause in _error_and_causes(error))


def _http_status(error: BaseException) -> int | None:
    """Return the status of the HTTP response behind an error, or None if there was no response."""
    for cause in _error_and_causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return response.status_code
    return None


def _error_and_causes(error: BaseException | None) -> list[BaseException]:
    """Return an error, the one that it was raised from, and so on."""
    errors = []
    while error is not None:
        errors.append(error)
        error = error.__cause__
    return errors
