"""The mapping that every format is opened as."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dnnwrap.io.checkpoints.configs import FindConfig
from dnnwrap.io.faults import reading

Readers = dict[str, Callable[[], Any]]  # for each key, what reads its tensor


class Checkpoint(Mapping[str, Any]):
    def __init__(
        self, name: object, readers: Readers, find_config: FindConfig | None = None
    ) -> None:
        self.find_config = find_config
        self.shares_folder = False  # so a configuration beside it may be another program's
        self._name = name
        self._readers = readers

    def __getitem__(self, key: str) -> Any:
        read = self._readers[key]
        with reading(f"{key!r} in {self._name}"):
            return read()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
