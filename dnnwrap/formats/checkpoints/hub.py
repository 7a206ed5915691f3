"""Files from the Hugging Face hub, through its cache."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from dnnwrap.errors import InputError
from dnnwrap.formats.checkpoints.folders import USUAL_NAMES
from dnnwrap.formats.checkpoints.shards import FindShard

_SOURCE = re.compile(r"hf:([^/@]+/[^/@]+)(?:/([^@]+))?(?:@(.+))?")


def download(source: str) -> tuple[Path, FindShard]:
    """The checkpoint or its index, and what downloads a shard that lies beside it."""
    match = _SOURCE.fullmatch(source)
    if not match:
        raise InputError(f"{source!r} must have the form hf:org/repo[/file][@revision].")
    repo, file, revision = match.groups()
    name, path = _first_of([file] if file else USUAL_NAMES, source, repo, revision)

    def download_shard(shard: str) -> Path:
        # The cache keeps a file under snapshots/COMMIT. The branch may have moved since.
        commit = path.parents[len(name.parts) - 1].name
        return _first_of([str(name.parent / shard)], source, repo, commit)[1]

    return path, download_shard


def _first_of(
    names: Sequence[str], source: str, repo: str, revision: str | None
) -> tuple[PurePosixPath, Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    first_error, is_offline = None, False
    for name in names:
        try:
            path = hf_hub_download(repo, name, revision=revision, local_files_only=is_offline)
            return PurePosixPath(name), Path(path)
        except LocalEntryNotFoundError as error:
            first_error = first_error or error
            # A mirror may refuse one name and serve the next. Where nothing answers, wait once.
            is_offline = not isinstance(error.__cause__, HfHubHTTPError)
        except EntryNotFoundError:
            continue
        except Exception as error:  # the hub lets its HTTP library's errors through
            raise _failure(name, source, error) from error
    if first_error:
        raise _failure(" or ".join(names), source, first_error) from first_error
    raise InputError(
        f"cannot get {' or '.join(names)} from {source}: the repository has no such file. "
        f"Name one that it has, as hf:{repo}/FILE."
    )


def _failure(name: str, source: str, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(
        f"cannot get {name} from {source}: {cause} Check the name and the network, or pass "
        "weights from a file."
    )
