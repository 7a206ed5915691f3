"""What is wrong with a file that cannot be read, said in the same words for every format."""

from collections.abc import Iterator
from contextlib import contextmanager

from dnnwrap.base.errors import Error, InputError, MemoryLimitError

_FETCH_AGAIN = "Download or copy it again."


class FileFault(Exception):
    """A cause and a cure, worded to follow the file's name, which `reading` knows."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever goes wrong in the block into an InputError. EOFError means truncated."""
    try:
        yield
    except Error:
        raise
    except FileFault as fault:
        raise InputError(f"{name} {fault}") from None
    except EOFError:
        raise InputError(f"{name} is truncated: it ends too early. {_FETCH_AGAIN}") from None
    except MemoryError as error:
        raise InputError(str(MemoryLimitError.of(name, error))) from None
    except Exception as error:  # on damaged input, parsers raise almost anything
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {name}: {error.strerror}. Check the path.") from None
        cause = str(error).rstrip(".") or type(error).__name__
        raise InputError(f"{name} is damaged: {cause}. {_FETCH_AGAIN}") from error


@contextmanager
def within_memory(name: object) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryLimitError.of(name, error) from None


def refuse_stand_in(head: bytes) -> None:
    """Recognise, from its first bytes, what a failed download leaves in a file's place."""
    if not head:
        raise FileFault(f"is empty. {_FETCH_AGAIN}")
    text = head.decode("utf-8-sig", "replace").lstrip().lower()
    if text.startswith("version https://git-lfs"):
        raise FileFault(
            "is a Git LFS pointer, not the file that it stands for. "
            "Run `git lfs pull` in its repository."
        )
    if text.startswith(("<!doctype html", "<html", "<head", "<!--")):
        raise FileFault("is an HTML page. Download the file itself, from its raw or download link.")
