"""The files that ship with dnnwrap: models/ and config/."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def yaml_files(folder: str) -> dict[str, Path]:
    """The YAML files of a shipped folder, by name."""
    # A wheel holds the folders under data/; a checkout holds them beside the package.
    root = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent
    return dict(sorted((path.stem, path) for path in (root / folder).glob("*.yaml")))
