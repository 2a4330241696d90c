"""Finding a model's config.json, in a folder or on the Hugging Face hub, without torch."""

from pathlib import Path

from circuits.errors import CircuitsError, one_line, require


def config_file(name: str, revision: str | None = None) -> Path:
    folder = Path(name)
    if name and folder.exists():
        require(folder.is_dir(), f"{name} is a file: give the folder that holds the model")
        require(revision is None, f"{name} is a folder, which has no revision {revision!r}")
        require((folder / "config.json").is_file(), f"{name} holds no model: it has no config.json")
        return folder / "config.json"

    from huggingface_hub import errors, hf_hub_download

    unknown = f"{name!r} is neither a folder nor a model on the Hugging Face hub"
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except errors.HFValidationError as error:
        raise CircuitsError(unknown) from error
    except errors.GatedRepoError as error:
        raise CircuitsError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise CircuitsError(f"{name} has no revision {revision!r}") from error
    except Exception as error:
        wanted = name if revision is None else f"{name} at revision {revision!r}"
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        status = getattr(response, "status_code", None)
        if status in (401, 403, 404):
            raise CircuitsError(
                f"cannot find {wanted}: it is no folder, and the Hugging Face hub does not offer it (HTTP {status})"
            ) from error
        cause = "the hub cannot be reached" if isinstance(error, errors.LocalEntryNotFoundError) else one_line(error)
        raise CircuitsError(f"cannot get {wanted}: it is no folder, it is not cached, and {cause}") from error
