"""Files from the Hugging Face hub, with its failures put in plain words."""

import logging
import re
from pathlib import Path
from types import ModuleType

from duplex.errors import DuplexError

log = logging.getLogger("duplex")


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def is_cached(repo: str, name: str) -> bool:
    return isinstance(_client(repo).try_to_load_from_cache(repo, name), str)


def hub_file(repo: str, name: str) -> Path | None:
    """The file's path in the local cache, or None if the repository has no such file.

    What is cached is used without asking the hub, so a server starts when the network is down.
    """
    hub = _client(repo)
    try:
        cached = hub.try_to_load_from_cache(repo, name)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None:  # the cache's commit lacks it, but a later one may have had it
            return _in_any_commit(hub, repo, name, since=_reference(hub, repo).stat().st_mtime)
        return Path(_download(hub, repo, name))
    except hub.errors.LocalEntryNotFoundError as error:
        failure = error.__cause__ or error
    except hub.errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub's HTTP library, and so its exceptions, vary with its version
        failure = error
    if earlier := _in_any_commit(hub, repo, name):  # another program has moved the cache on to a new commit
        return earlier
    raise _explain(repo, failure)


def _download(hub: ModuleType, repo: str, name: str) -> str:
    """Asking for "main" would move the cache on to the newest commit, where it has none of the other files."""
    if not (reference := _reference(hub, repo)).is_file():
        return str(hub.hf_hub_download(repo, name))
    try:
        return str(hub.hf_hub_download(repo, name, revision=reference.read_text().strip()))
    except hub.errors.LocalEntryNotFoundError:
        raise
    except (hub.errors.EntryNotFoundError, hub.errors.RevisionNotFoundError):
        newest = hub.get_hf_file_metadata(hub.hf_hub_url(repo, name)).commit_hash
        return str(hub.hf_hub_download(repo, name, revision=newest))


def _reference(hub: ModuleType, repo: str) -> Path:
    """The file that names the commit which the cache takes for "main"."""
    return Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs", "main")


def _in_any_commit(hub: ModuleType, repo: str, name: str, since: float = 0) -> Path | None:
    copies = [snapshot / name for snapshot in _reference(hub, repo).parents[1].glob("snapshots/*")]
    fetched = {copy: copy.lstat().st_mtime for copy in copies if copy.is_file()}
    return max((copy for copy in fetched if fetched[copy] >= since), key=fetched.__getitem__, default=None)


def optional_hub_file(repo: str, name: str) -> Path | None:
    """Like `hub_file`, for a file that an already downloaded repository may not have.

    `snapshot_download` does not mark the files that a repository lacks, so only the hub can confirm that one is
    absent. A complete download must still start when the hub cannot be asked.
    """
    try:
        return hub_file(repo, name)
    except DuplexError as error:
        log.warning("%s has no %s in the cache, so it starts without one. %s", repo, name, error.message)
        return None


def damaged_file(path: Path, problem: str, code: str = "invalid_model") -> DuplexError:
    """An error that names the file and says how to get a good copy."""
    # The hub's cache holds links to blobs. If only the link is deleted, the next start links the same blob again.
    blob = path.resolve()
    remedy = f"Delete {blob}" if path.is_symlink() else "Delete it"
    return DuplexError(code, f"{path} {problem}. {remedy} and download it again.")


def _client(repo: str) -> ModuleType:
    try:
        import huggingface_hub.errors
    except ImportError:
        raise DuplexError(
            "missing_dependency", f"Downloading {repo} needs huggingface_hub. Install it, or name a folder instead."
        ) from None
    return huggingface_hub


def _explain(repo: str, error: BaseException) -> DuplexError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    reason = " ".join((getattr(error, "server_message", None) or "").split())[:400]
    quoted = f' The hub said: "{reason}"' if reason else ""
    kind = type(error).__name__

    # The hub's client files most 401s under "not found", so a bad token shows only in the hub's own words.
    if status in (401, 403) and re.search(r"token|credentials", reason, re.IGNORECASE):
        advice = "Set HF_TOKEN to a current token that may read gated repositories"
        return DuplexError(
            "model_gated", f"The hub refused your token for {repo}. {advice} (huggingface.co/settings/tokens).{quoted}"
        )
    if kind == "GatedRepoError":
        advice = f"Accept its licence at https://huggingface.co/{repo}, then set HF_TOKEN to your token."
        return DuplexError("model_gated", f"The hub refused access to {repo}. {advice}{quoted}")
    if status == 404 or kind == "RepositoryNotFoundError":
        advice = "Check the name, and HF_TOKEN if it is private."
        return DuplexError("unknown_model", f"{repo} is neither a folder nor on the hub. {advice}{quoted}")
    if status in (401, 403):
        advice = "Check HF_TOKEN, and any proxy on the way."
        return DuplexError("model_gated", f"Access to {repo} was refused with status {status}. {advice}{quoted}")
    cause = (str(error).strip().splitlines() or [kind])[0]
    advice = "Check the network and the disk, or name a folder instead."
    return DuplexError("download_failed", f"Cannot download {repo} ({cause}). {advice}{quoted}")
