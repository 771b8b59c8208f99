"""A folder of PNG or JPEG images for each class, at any depth. A class is named by its path, as in Latin/letter01."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastproto.data.examples import ImageFile
from fastproto.data.formats.class_folders import entries
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.image import EXTENSIONS
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.names import listed, plain
from fastproto.data.images import image_file, printable
from fastproto.data.source import DataError

_FOLDERS_TO_JUDGE_BY = 50
_MANY_IMAGES = 5000  # their check takes seconds
_LEAST_SHARE = 0.25  # of the files; an image often has a caption or an annotation beside it
_OTHER_IMAGES = (".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".avif", ".pgm", ".ppm")  # they are not read
_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing", "base", "novel")


class _Folder(NamedTuple):
    path: Path
    images: list[Path]
    other_files: list[Path]
    subfolders: list[Path]


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[_Folder]:
    """The folder, and then all below it, in the order of their names. Links are followed."""
    if path.resolve() in above:
        raise DataError(f"{path} is a link to a folder that holds it")
    folder = _Folder(path, [], [], [])
    for entry in entries(path):
        files = folder.images if entry.suffix.lower() in EXTENSIONS else folder.other_files
        (folder.subfolders if entry.is_dir() else files).append(entry)
    yield folder
    for subfolder in folder.subfolders:
        yield from _walk(subfolder, (*above, path.resolve()))


def recognises(file: DataFile) -> bool:
    """Loose files at the top, such as a README or a logo, count only where there are no others."""
    filled = (folder for folder in _walk(Path(file.path)) if folder.images or folder.other_files)
    folders = list(itertools.islice(filled, _FOLDERS_TO_JUDGE_BY))
    folders = [folder for folder in folders if folder.path != Path(file.path)] or folders
    files = [path for folder in folders for path in folder.images + folder.other_files]
    images = sum(path.suffix.lower() in EXTENSIONS + _OTHER_IMAGES for path in files)
    return images > 0 and images >= _LEAST_SHARE * len(files)


def read(file: DataFile) -> list[ImageFile]:
    """Queries too are all checked at once, since a late fault would waste far longer work by the encoder."""
    top = Path(file.path)
    roots = [top]
    if file.options.splits:
        parts = [path.name for path in entries(top) if path.is_dir()]
        file.options.check_splits(top, parts)
        roots = [top / name for name in parts if plain(name) in file.options.splits]
    listing = [row for root in roots for row in _listing(root, file.options)]
    if not listing:
        raise DataError(f"{top} holds no PNG or JPEG images; convert images of other kinds to one of those")
    if len(listing) >= _MANY_IMAGES:
        logging.getLogger("fastproto").info(f"{top}: checking {len(listing):,} images")
    return list(itertools.starmap(image_file, listing))


def _listing(root: Path, options: ReadOptions) -> list[tuple[Path, str]]:
    """Each image's path and label."""
    folders = list(_walk(root))
    _refuse_splits(root, folders, options)
    unread = [path for folder in folders for path in folder.other_files]
    if unread:
        names = listed([printable(path.relative_to(root)) for path in unread[:5]])
        warnings.warn(f"{root}: files that are no PNG or JPEG are not read ({len(unread):,}): {names}", stacklevel=2)
    if not options.labelled:
        return [(path, "") for folder in folders for path in folder.images]
    top, *below = folders
    if top.images and not any(folder.images for folder in below):
        raise DataError(f"{root} has no folder for each class; put each class's images in a folder of its own")
    if top.images:
        names = listed([printable(path.name) for path in top.images])
        warnings.warn(f"{root}: {names} are in no class's folder, and are not read", stacklevel=2)
    classes = {folder.path for folder in below if folder.images}
    for folder in below:
        if not folder.images and not folder.subfolders:
            warnings.warn(f"{folder.path} has no images, so it gives no class", stacklevel=2)
        outer = classes.intersection(folder.path.parents) if folder.images else None
        if outer:
            raise DataError(
                f"{folder.path} lies in {min(outer)}, and both hold images; if they are one class, put its images in "
                "one folder, and else move one out of the other"
            )
    return [(path, printable(x.path.relative_to(root).as_posix()).strip()) for x in below for path in x.images]


def _refuse_splits(root: Path, folders: list[_Folder], options: ReadOptions) -> None:
    """Otherwise train/cat and test/cat would be two classes."""
    with_subfolders = {folder.path for folder in folders if folder.subfolders}
    for folder in folders:
        splits = [path for path in folder.subfolders if plain(path.name) in _SPLITS]
        if len(splits) > 1 and with_subfolders.intersection(splits):
            names = [path.name for path in splits]
            if folder.path == root and not options.splits:
                raise options.unchosen_splits(root, names)
            raise DataError(f"{folder.path} has the splits {', '.join(names)}; name the folder of one")
