"""A DICOM image, through pydicom: rescaled, windowed and inverted as its own tags say."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats, to_bytes
from pixelaudit.core.errors import UnreadableError, require_extra
from pixelaudit.data.depth import Samples
from pixelaudit.data.files import MAX_PIXELS

_BEYOND_ANY_WINDOW = np.array([-1e30, 1e30])


def dicom_samples(path: Path) -> Samples:
    with warnings.catch_warnings(action="ignore"):  # few files keep every rule of the standard
        return _samples(_opened(path))


def dicom_size(path: Path) -> tuple[int, int]:
    with warnings.catch_warnings(action="ignore"):
        tags = _opened(path, stop_before_pixels=True)
        return tags.Rows, tags.Columns


def _opened(path: Path, stop_before_pixels: bool = False) -> Any:
    require_extra("dicom", "pydicom")
    import pydicom

    tags = pydicom.dcmread(path, stop_before_pixels=stop_before_pixels)
    if "Rows" not in tags:
        raise UnreadableError("a DICOM file without an image")
    if (frames := int(tags.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableError(f"a stack of {frames} frames: save each in a file of its own")
    if tags.Rows * tags.Columns > MAX_PIXELS:
        raise UnreadableError(f"past the limit of {MAX_PIXELS:,} pixels")
    # An enhanced image keeps its rescale and window in functional groups.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in tags.get(groups) or ():
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(name) or ():
                    tags.update(item)
    return tags


def _samples(tags: Any) -> Samples:
    from pydicom import pixels

    stored, photometric = tags.pixel_array, tags.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, tags)[..., :3]
        return Samples(colours, white=np.iinfo(colours.dtype).max)
    values = pixels.apply_modality_lut(stored, tags) if stored.ndim == 2 else stored
    # Only stored values that mean themselves have the depth that the file states.
    is_plain = stored.dtype.kind == "u" and tags.get("RescaleIntercept") in (0, None)
    is_plain &= tags.get("RescaleSlope") in (1, None) and "ModalityLUTSequence" not in tags
    values = np.atleast_3d(stored if is_plain else values.astype(np.float64))
    white = 2**tags.BitsStored - 1 if is_plain and tags.BitsStored < 16 else None
    shares = _through_window(values, tags) if stored.ndim == 2 else None
    is_white_zero = photometric == "MONOCHROME1"
    if shares is None and values.dtype == np.uint8:
        shares = values / (white or 255)
    shown = None if shares is None else to_bytes(255 * (1 - shares if is_white_zero else shares))
    # Depth leaves 8-bit values alone, so those are handed over as they are to be seen.
    if shown is not None and values.dtype == np.uint8:
        return Samples(shown)
    return Samples(values, white, is_white_zero, shown=shown)


def _through_window(values: NDArray[Any], tags: Any) -> Floats | None:
    """From 0 for the window's lowest value to 1 for its highest. Of several, the first is used."""
    from pydicom import pixels

    shares: Floats
    if tags.get("VOILUTSequence"):
        top = 2 ** tags.VOILUTSequence[0].LUTDescriptor[2] - 1
        shares = pixels.apply_voi(np.rint(values).astype(np.int64), tags) / top
    elif tags.get("WindowCenter") is not None and tags.get("WindowWidth"):
        black, white = pixels.apply_windowing(_BEYOND_ANY_WINDOW, tags)
        shares = (pixels.apply_windowing(values, tags) - black) / (white - black)
    else:
        return None
    return shares
