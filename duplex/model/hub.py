"""Files from the Hugging Face hub, with its failures put in plain words."""

from pathlib import Path

from duplex.errors import DuplexError


def hub_file(repo: str, name: str) -> Path | None:
    """The file's path in the local cache, or None if the repository has no such file.

    What is cached is used without asking the hub, so a server starts when the network is down.
    """
    try:
        import huggingface_hub as hub
        from huggingface_hub import errors
    except ImportError:
        raise DuplexError(
            "missing_dependency", f"Downloading {repo} needs huggingface_hub. Install it, or name a folder instead."
        ) from None

    cached = hub.try_to_load_from_cache(repo, name)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what does not exist
    try:
        return Path(hub.hf_hub_download(repo, name))
    except errors.LocalEntryNotFoundError as error:
        raise _explain(repo, error.__cause__ or error) from None
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub's HTTP library, and so its exceptions, vary with its version
        raise _explain(repo, error) from None


def _explain(repo: str, error: BaseException) -> DuplexError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    page = f"https://huggingface.co/{repo}"
    if status == 404 or type(error).__name__ == "RepositoryNotFoundError":
        return DuplexError(
            "unknown_model",
            f"{repo} is neither a folder nor on the hub. Check the name, and HF_TOKEN if it is private.",
        )
    if status in (401, 403):
        return DuplexError(
            "model_gated",
            f"The hub refused access to {repo}. Accept its licence at {page}, then set HF_TOKEN to your token.",
        )
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    return DuplexError(
        "download_failed",
        f"Cannot download {repo} ({cause}). Check the network and the disk, or name a folder instead.",
    )
