"""Make a model's samples from image files."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from act_rewrite.errors import FileError
from act_rewrite.files import in_counting_order, visible_files
from act_rewrite.measure.inputs.arrays import convert, filled, groups_of
from act_rewrite.measure.inputs.companions import library
from act_rewrite.measure.inputs.labels import Labeller
from act_rewrite.measure.inputs.preprocessor import Preprocessor
from act_rewrite.measure.inputs.record import Origin, Record
from act_rewrite.measure.inputs.spec import Input, Sample

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
)


def image_files(path: Path) -> list[Path]:
    """The folders take turns, so that the first few images are of every class."""
    files = visible_files(path) if path.is_dir() else [path]
    seen, turns = Counter[Path](), {}
    for file in sorted((each for each in files if each.suffix.lower() in SUFFIXES), key=in_counting_order):
        turns[file] = seen[file.parent]
        seen[file.parent] += 1
    return sorted(turns, key=turns.__getitem__)


class ImageInputs:
    def __init__(self, model: Path, inputs: Sequence[Input]) -> None:
        required = [each for each in inputs if not each.has_default]
        self._masks = [each for each in required if "mask" in each.name and len(each.shape or ()) == 3]
        others = [each for each in required if each not in self._masks]
        if len(others) != 1 or len(shape := others[0].shape or (None,) * 4) not in (3, 4):
            names = ", ".join(f"'{each.name}'" for each in required[:6]) or "nothing"
            raise FileError(
                f"{model} takes {names}, which is not one image. "
                "Give its inputs as arrays, or from a FILE.py."
            )
        self._pixels, self._has_batch = others[0], len(shape) == 4
        self._channels_come_last = shape[-1] in (1, 3) and shape[-3] not in (1, 3)
        self._is_grey = shape[-1 if self._channels_come_last else -3] == 1
        self._batch = shape[0] if self._has_batch and isinstance(shape[0], int) and shape[0] > 0 else 1

    def records(
        self, files: Iterable[Path], root: Path, preprocessor: Preprocessor, labeller: Labeller
    ) -> Iterator[Record]:
        for group in groups_of(files, self._batch):
            images = [self._read(each, preprocessor) for each in group]
            if len({each.shape for each in images}) > 1:
                raise FileError(f"{group[0]} and the rest of its batch of {self._batch} differ in size.")
            feed = self._feed(filled(np.stack(images), self._batch), preprocessor, group[0])
            origins = [_origin(each, root, labeller) for each in group]
            yield Record(feed, origins, self._has_batch, self._batch - len(group))

    def _feed(self, pixels: NDArray[np.uint8], preprocessor: Preprocessor, file: Path) -> Sample:
        """A model that takes bytes scales them itself."""
        values: NDArray[Any] = preprocessor.values(pixels) if self._pixels.is_float else pixels
        values = values if self._channels_come_last else values.transpose(0, 3, 1, 2)
        place = f"{file}, as the preprocessor sizes it"
        feed = {self._pixels.name: convert(values if self._has_batch else values[0], self._pixels, place)}
        for mask in self._masks:
            sizes = zip(mask.shape or (), pixels.shape, strict=False)
            feed[mask.name] = np.ones(
                [own if isinstance(own, int) else size for own, size in sizes], mask.dtype
            )
        return feed

    def _read(self, file: Path, preprocessor: Preprocessor) -> NDArray[np.uint8]:
        """As a viewer shows it: upright, and over white where it is transparent."""
        pillow, operations = library("PIL.Image", "images"), library("PIL.ImageOps", "images")
        try:
            with warnings.catch_warnings(action="ignore"), pillow.open(file) as opened:
                image = operations.exif_transpose(opened)
                if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them
                    image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                if image.has_transparency_data:
                    image = pillow.alpha_composite(
                        pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
                    )
                return np.atleast_3d(
                    np.asarray(preprocessor.sized(image.convert("L" if self._is_grey else "RGB")))
                )
        except pillow.UnidentifiedImageError as error:
            raise FileError(f"Cannot read {file}: it is not an image that Pillow knows.") from error
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            raise FileError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from error


def _origin(file: Path, root: Path, labeller: Labeller) -> Origin:
    """Its label is the innermost of its folders that names a class."""
    name = file.relative_to(root) if file != root else Path(file.name)
    folders = name.parent.parts[::-1]
    numbers = (number for each in folders if (number := labeller.class_named(each)) is not None)
    label = next(numbers, folders[0] if folders else None)
    return labeller.origin(name.as_posix(), {"file": str(file), "label": label}, str(file))
