"""Telling tissue from glass, in the bytes of an overview, of shape (height, width, 3)."""

import numpy as np
from PIL import Image
from scipy import ndimage

LIGHT = 205  # a pixel is background if no channel is darker than this, and it is grey
GREY = 20  # the most by which a grey pixel's channels differ
BLACK = 15  # it is also background if no channel is brighter than this

CLEAR = 242  # each channel of ordinary glass
DARKEST_GLASS = 150
MOST_TINT = 50  # by which the channels of glass differ
EVEN = 6  # the most by which neighbouring parts of glass differ
LEAST_GLASS = 0.02  # of an overview, for its colour to be measured
LEAST_TINTED = 0.1  # the same for tinted glass, since a smaller even part may be tissue
DARKEST_INNER = 180  # glass that lies beside pure white
SPECK = 1000  # square micrometres; a smaller piece is a nucleus or a few, and no section
LEAST_SPECKS = 0.001  # of an overview; fewer are dust

PALE_TINT = 8  # the least by which the channels of pale tissue differ
PALE_SHADE = 12  # and by which its green is darker than the glass's, since the usual stains all absorb green
PALE_WIDTH = 40  # micrometres; a narrower band of pale pixels is only the blurred edge of darker tissue
FAT_CELL = (600, 30_000)  # square micrometres
FEWEST_CELLS = 3  # side by side
TEAR = 4  # micrometres; so wide a gap in a membrane is closed
MEMBRANE = 16  # micrometres, at most


def not_blank(rgb: np.ndarray) -> np.ndarray:
    """The mask of the pixels that are neither light grey nor black. It suits any picture."""
    darkest, brightest = _extremes(rgb)
    is_light_grey = (darkest > LIGHT) & (brightest - darkest < GREY)
    return ~is_light_grey & (brightest > BLACK)


def tissue_on_glass(rgb: np.ndarray, mpp: float) -> np.ndarray:
    """The mask of a slide's tissue, pale tissue and fat included, against the colour of its own glass.

    `mpp` is the micrometres to a pixel of the overview.
    """
    glass = glass_colour(rgb)
    if glass is not None and not_blank(glass) and _has_only_specks(not_blank(_cleared(rgb, glass)), mpp):
        glass = None  # it is evenly stained tissue, with its nuclei
    cleared = rgb if glass is None else _cleared(rgb, glass)
    is_stained = not_blank(cleared if glass is not None and is_tinted(glass) else rgb)
    darkest, brightest = _extremes(cleared)
    is_blank = ~is_stained & (brightest > 2 * BLACK)
    is_pale = is_blank & (brightest - darkest >= PALE_TINT) & (cleared[..., 1] <= CLEAR - PALE_SHADE)
    is_mostly_pale = ndimage.uniform_filter(is_pale * np.uint8(255), _pixels(PALE_WIDTH, mpp)) > 127
    return is_stained | (is_blank & is_mostly_pale) | _fat(is_blank & ~is_pale, is_stained, mpp)


def glass_colour(rgb: np.ndarray) -> np.ndarray | None:
    """The colour of the lightest large part that is even and nearly grey; None if there is no such part."""
    small = np.asarray(Image.fromarray(rgb).reduce(max(1, max(rgb.shape) // 256))).astype(np.int16)
    red, green, blue = np.moveaxis(small, 2, 0)
    darkest, brightest = _extremes(small)
    is_even = ndimage.maximum_filter(green, 3) - ndimage.minimum_filter(green, 3) <= EVEN
    is_pink = green < np.minimum(red, blue) - EVEN
    could_be = is_even & ~is_pink & (darkest >= DARKEST_GLASS) & (brightest - darkest <= MOST_TINT)
    # What a scanner skipped is filled with pure white. Grey or yellowed glass inside that has darker tissue on it.
    is_scanned = darkest < 254
    is_inner = could_be & is_scanned & (blue <= green + EVEN) & (darkest >= DARKEST_INNER)
    has_tissue = np.mean(green < DARKEST_GLASS) > 0.002
    if has_tissue and is_inner.sum() > 0.25 * is_scanned.sum():
        could_be &= is_scanned
    if could_be.mean() < LEAST_GLASS:
        return None
    colours = small[could_be]
    lightness = colours.sum(1)
    glass = np.median(colours[lightness >= np.quantile(lightness, 0.8)], axis=0)
    return None if is_tinted(glass) and could_be.sum() < LEAST_TINTED * np.sum(brightest > BLACK) else glass


def is_tinted(glass: np.ndarray) -> bool:
    """Whether glass is so dark or so coloured that its noise could pass for tissue."""
    return bool(glass.min() < LIGHT + GREY or np.ptp(glass) > GREY / 2)


def lies_on_tinted_glass(rgb: np.ndarray) -> bool:
    """Whether nearly all of a picture's rim is of one such colour, and `not_blank` keeps it."""
    rim = _rim(rgb)
    colour = np.median(rim, axis=0)
    if np.mean(np.abs(rim - colour).max(1) <= EVEN) < 0.9 or not_blank(rim).mean() < 0.9:
        return False
    glass = glass_colour(rgb)
    return glass is not None and bool(np.abs(glass - colour).max() <= EVEN)


def _cleared(rgb: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """The picture as it would be on ordinary glass. What is lighter than the glass becomes glass."""
    tables = CLEAR * np.minimum(np.arange(256) / glass[:, None], 1)
    return np.asarray(Image.fromarray(rgb).point(tables.round().astype(int).ravel().tolist()))


def _has_only_specks(is_darker: np.ndarray, mpp: float) -> bool:
    """Whether most of what is darker than an even background is scattered over it, and not in large pieces."""
    areas = np.bincount(ndimage.label(is_darker)[0].ravel())[1:]
    in_specks = areas[areas * mpp**2 < SPECK].sum()
    return bool(in_specks > max(areas.sum() / 2, LEAST_SPECKS * is_darker.size))


def _fat(is_clear: np.ndarray, is_stained: np.ndarray, mpp: float) -> np.ndarray:
    """Groups of closed, clear spaces of a fat cell's size, with mostly thin walls. A gland lies in solid tissue."""
    tear = round(TEAR / mpp) | 1
    is_inside = ~_spread(~is_clear, tear)
    spaces, count = ndimage.label(is_inside)
    areas = np.bincount(spaces.ravel()) * mpp**2
    could_be = (areas >= FAT_CELL[0]) & (areas <= FAT_CELL[1])
    could_be[0] = False  # the walls themselves
    could_be[_rim(spaces)] = False
    if not could_be.any():
        return np.zeros_like(is_clear)
    width = _pixels(MEMBRANE, mpp)
    is_beside_solid = _spread(~_spread(~is_stained, width), 2 * width + 1)
    is_edge = is_inside & _spread(~is_inside, 3)
    edges = np.bincount(spaces[is_edge], minlength=count + 1)
    solid_edges = np.bincount(spaces[is_edge & is_beside_solid], minlength=count + 1)
    is_cell = (could_be & (2 * solid_edges < edges))[spaces]
    groups, _ = ndimage.label(_spread(is_cell, width + tear))
    group_of_space = np.zeros(count + 1, int)
    group_of_space[spaces[is_cell]] = groups[is_cell]
    is_fat = (group_of_space > 0) & (np.bincount(group_of_space)[group_of_space] >= FEWEST_CELLS)
    return _spread(is_fat[spaces], tear)


def _spread(mask: np.ndarray, width: int) -> np.ndarray:
    """Each true pixel becomes a square of this width."""
    return ndimage.maximum_filter(mask, width) if width > 1 else mask


def _rim(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _pixels(micrometres: float, mpp: float) -> int:
    """The odd width of a filter, from 3 up."""
    return max(3, round(micrometres / mpp) | 1)


def _extremes(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's darkest and brightest channel. A reduction over so short an axis would be ten times slower."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
