"""What a preprocessor_config.json says to do to an image."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from act_rewrite.measure.inputs.companions import read_settings, understanding

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 1 << 27

_BILINEAR = 2
_NEVER_CROPPED_FROM = 384  # ConvNeXt's rule, from which `crop_pct` comes
_SQUARE_THOUGH_CROPPED = ("deit", "beit")
_KNOWN_STEPS = {
    *("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb", "do_flip_channel_order"),
    *("do_convert_annotations", "do_reduce_labels"),  # these two are for labels
}


@dataclass(frozen=True)
class Preprocessor:
    exact: tuple[int, int] | None
    """Sizes are height and width."""
    shortest: int | None
    longest: int | None
    resample: int
    crop: tuple[int, int] | None
    scale: float
    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]
    flips_channels: bool
    unknown_steps: list[str]

    def sized(self, image: "Image") -> "Image":
        height, width = self.exact or self._keeping_the_aspect(image.height, image.width)
        if height * width > MOST_PIXELS:
            raise ValueError(f"resized, it is past the limit of {MOST_PIXELS:,} pixels")
        image = image.resize((width, height), self.resample)
        if not self.crop:
            return image
        top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
        return image.crop((left, top, left + self.crop[1], top + self.crop[0]))

    def values(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Channels come last."""
        channels = pixels.shape[-1]
        values = ((pixels * self.scale).astype(np.float32) - self.mean[:channels]) / self.deviation[:channels]
        return values[..., ::-1] if self.flips_channels else values

    def _keeping_the_aspect(self, height: int, width: int) -> tuple[int, int]:
        short, long = sorted((height, width))
        if self.shortest and self.shortest * long / short <= (self.longest or np.inf):
            short, long = self.shortest, int(self.shortest * long / short)
        elif self.longest:
            short, long = max(round(self.longest * short / long), 1), self.longest
        return (short, long) if height <= width else (long, short)


def read_preprocessor(path: Path) -> Preprocessor:
    settings = {key: value for key, value in read_settings(path).items() if value is not None}
    with understanding(path):
        if not {"size", "image_mean", "do_resize", "do_rescale"} & settings.keys():
            raise ValueError("it says nothing of images")
        size = _size(settings) if settings.get("do_resize", True) else {}
        crop = (
            _pair(settings["crop_size"]) if settings.get("do_center_crop", "crop_size" in settings) else None
        )
        if (side := size.get("shortest_edge")) and "crop_pct" in settings:
            size, crop = {"shortest_edge": int(side / settings["crop_pct"])}, crop or (side, side)
            size = {"height": side, "width": side} if side >= _NEVER_CROPPED_FROM else size
        normalises = settings.get("do_normalize", "image_mean" in settings)
        mean, deviation = (settings["image_mean"], settings["image_std"]) if normalises else (0, 1)
        if not np.all(np.float32(deviation)):
            raise ValueError("its image_std is 0")
        steps = {key for key, value in settings.items() if key.startswith(("do_", "include_")) and value}
        return Preprocessor(
            exact=_pair(size) if "height" in size else None,
            shortest=int(size.get("shortest_edge", 0)) or None,
            longest=int(size.get("longest_edge", 0)) or None,
            resample=int(settings.get("resample", _BILINEAR)),
            crop=crop,
            scale=float(settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1),
            mean=np.resize(np.array(mean, np.float32), 3),
            deviation=np.resize(np.array(deviation, np.float32), 3),
            flips_channels=bool(settings.get("do_flip_channel_order")),
            unknown_steps=sorted(steps - _KNOWN_STEPS),
        )


def _size(settings: dict[str, Any]) -> dict[str, int]:
    """Older files give one number. It is the shortest edge where a crop or a longest edge follows."""
    if isinstance(size := settings.get("size", {}), dict):
        sizes = {key: value for key, value in size.items() if value}
        if sizes and not {"height", "shortest_edge", "longest_edge"} & sizes.keys():
            raise ValueError(f"its size has {', '.join(sizes)}, and neither a height nor an edge")
        return sizes
    kind = str(settings.get("image_processor_type") or settings.get("feature_extractor_type")).lower()
    follows = settings.get("do_center_crop") or {"crop_pct", "max_size"} & settings.keys()
    if isinstance(size, int) and follows and not kind.startswith(_SQUARE_THOUGH_CROPPED):
        return {"shortest_edge": size, "longest_edge": settings.get("max_size", 0)}
    return dict(zip(("height", "width"), _pair(size), strict=True))


def _pair(size: Any) -> tuple[int, int]:
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else np.resize(size, 2)
    return int(height), int(width)
