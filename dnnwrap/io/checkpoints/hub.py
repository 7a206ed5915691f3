"""Files from the Hugging Face hub, through its cache."""

import re
from collections.abc import Sequence
from contextlib import suppress
from http.client import responses
from pathlib import Path, PurePosixPath

from dnnwrap.base.errors import InputError
from dnnwrap.io.checkpoints.folders import USUAL_NAMES

_SOURCE = re.compile(r"hf:([^/@]+/[^/@]+)(?:/([^@]+))?(?:@(.+))?")
_LOG_IN = "log in with `hf auth login` or HF_TOKEN"


class HubError(InputError):
    """The hub gives no answer about a file, and the cache lacks it."""


class Snapshot:
    """A checkpoint or its index, and the files that lie beside it in the same commit."""

    def __init__(self, source: str) -> None:
        match = _SOURCE.fullmatch(source)
        if not match:
            raise InputError(f"{source!r} must have the form hf:org/repo[/file][@revision].")
        self._source = source
        self._repo, file, self._revision = match.groups()
        self._failure: Exception | None = None  # after one, only the cache is asked
        self._refusal: Exception | None = None
        self._name, self.checkpoint = self._first_of([file] if file else USUAL_NAMES)
        # The cache keeps a file under snapshots/COMMIT. The branch may have moved since.
        self._revision = self.checkpoint.parents[len(self._name.parts) - 1].name

    def shard(self, name: str) -> Path:
        return self._first_of([str(self._name.parent / name)])[1]

    def beside(self, name: str) -> Path | None:
        """None where the repository has no such file."""
        from huggingface_hub import try_to_load_from_cache

        name = str(self._name.parent / name)
        if cached := try_to_load_from_cache(self._repo, name, revision=self._revision):
            return Path(cached) if isinstance(cached, str) else None  # it records absence too
        path = self._fetched(name)
        if path is None and self._failure:
            raise self._error(name, self._failure) from self._failure
        return path

    def _first_of(self, names: Sequence[str]) -> tuple[PurePosixPath, Path]:
        self._refusal = None
        for name in names:
            if path := self._fetched(name):
                return PurePosixPath(name), path
        wanted = names[0] if len(names) == 1 else "a checkpoint"
        if cause := self._failure or self._refusal:
            raise self._error(wanted, cause) from cause
        raise InputError(
            f"cannot get {' or '.join(names)} from {self._source}: the repository has no such "
            f"file. Name one that it has, as hf:{self._repo}/FILE."
        )

    def _fetched(self, name: str) -> Path | None:
        from huggingface_hub.errors import RevisionNotFoundError

        try:
            return self._cached(name) if self._failure else self._downloaded(name)
        except RevisionNotFoundError as error:
            raise self._error(name, error) from error
        except Exception as error:  # the hub lets its HTTP library's errors through
            if _is_refusal(error):
                self._refusal = error
                return None
            self._failure = error
            return self._cached(name)

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # a name that the hub does not allow, as it has said already
            path = try_to_load_from_cache(self._repo, name, revision=self._revision)
            return Path(path) if isinstance(path, str) else None
        return None

    def _downloaded(self, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        if not self._cached(name):
            # With nothing cached, a download retries for half a minute and then hides the cause.
            url = hub.hf_hub_url(self._repo, name, revision=self._revision)
            with suppress(EntryNotFoundError):  # which the download records in the cache
                hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        try:
            return Path(hub.hf_hub_download(self._repo, name, revision=self._revision))
        except LocalEntryNotFoundError as error:
            raise error.__cause__ or error from None
        except EntryNotFoundError:
            return None

    def _error(self, wanted: str, cause: Exception) -> HubError:
        return HubError(f"cannot get {wanted} from {self._source}: {self._explained(cause)}")

    def _explained(self, error: Exception) -> str:
        from huggingface_hub import errors

        match error:
            case errors.GatedRepoError():
                return f"the repository is gated. Ask for access on its page, and {_LOG_IN}."
            case errors.RepositoryNotFoundError():
                return f"the repository is not found, or is private. Check its name, or {_LOG_IN}."
            case errors.RevisionNotFoundError():
                return (
                    f"the repository has no revision {self._revision!r}. Name one of its "
                    "branches, tags or commits."
                )
            case errors.OfflineModeIsEnabled():
                return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset it for one load."
            case errors.HfHubHTTPError() if status := _status(error):
                said = error.server_message or responses.get(status, "an error")
                cure = f"Check the name, or {_LOG_IN}"
                if status == 429 or status >= 500:
                    cure = "Try again later, or pass weights from a file"
                return f"the hub answers {status} ({said.strip()}). {cure}."
        said = " ".join(str(error).split()).rstrip(".")
        cure = "Check the name" if isinstance(error, ValueError) else "Check the network and disk"
        return f"{type(error).__name__}: {said}. {cure}, or pass weights from a file."


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_refusal(error: Exception) -> bool:
    """A mirror says that it lacks a file with a bare 403 or 404, and may serve the next."""
    from huggingface_hub.errors import HfHubHTTPError

    return type(error) is HfHubHTTPError and _status(error) in (403, 404)
