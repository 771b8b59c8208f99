"""One PNG or JPEG image, as a query."""

from fastproto.data.examples import ImageFile
from fastproto.data.formats.file import DataFile
from fastproto.data.images import image_file
from fastproto.data.source import DataError

EXTENSIONS = (".png", ".jpg", ".jpeg", ".jpe", ".jfif")


def recognises(file: DataFile) -> bool:
    return file.source.start.startswith((b"\x89PNG\r\n", b"\xff\xd8\xff"))


def read(file: DataFile) -> list[ImageFile]:
    if file.options.labelled:
        raise DataError(f"{file.path} is one image, which has no label; name a folder with a folder for each class")
    file.options.check_splits(file.path, [])
    return [image_file(file.path)]
