"""Lists a user's folders, passing over what operating systems and Jupyter leave in them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from tf_mixed.errors import UserError

_VALIDATION = ("val", "validation", "valid", "dev", "test")


def _entries(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _walk(folder: Path) -> Iterator[Path]:
    for path in _entries(folder):
        yield from _walk(path) if path.is_dir() else [path]


def visible_files(folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    """The files in and below `folder` whose names end so, in either case."""
    return [path for path in _walk(folder) if path.name.lower().endswith(suffixes)]


def splits(root: Path) -> tuple[Path, Path | None]:
    """The folders for training and validation. Without a `train`, the first is `root` itself."""
    named = {path.name.lower(): path for path in subfolders(root)}
    if "train" not in named:
        return root, None
    return named["train"], next((named[name] for name in _VALIDATION if name in named), None)


def by_class(folder: Path, suffixes: tuple[str, ...]) -> list[tuple[Path, str]]:
    """Each file, with the name of the folder in `folder` that holds it."""
    found = []
    for path in subfolders(folder):
        if not (files := visible_files(path, suffixes)):
            raise UserError(f"{path} has no file that ends in {', '.join(suffixes)}. Remove it.")
        found += [(file, path.name) for file in files]
    if not found:
        raise UserError(
            f"{folder} has no folders. Put each class's files in one that is named after it, "
            f"such as {folder / 'cats' / ('1' + suffixes[0])}."
        )
    return found
