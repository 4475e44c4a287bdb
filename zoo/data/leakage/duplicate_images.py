"""Near-duplicate images: the same content, re-encoded at another quality or size.

A signature is a 64-byte perceptual hash of an image's pattern, which is its brightness on a coarse
grid, high-pass filtered and scaled to a root mean square of 1. Checkpoints store signatures, so
`compute_image_signatures` must not change.
"""

from collections.abc import Iterator

import numpy as np

from zoo.data.leakage.grouping import get_group_sizes, get_unmerged_pairs, merge_groups
from zoo.data.leakage.hashing import get_fixed_bytes

GRID_SIZE = 10  # cells per side
QUANTIZATION_STEPS = 13  # per unit of the pattern
# The bytes of a signature. It is all zero for an image with too little detail to compare.
KEY = slice(0, 7)  # a SimHash of the pattern, which finds candidate pairs
TOLERANCE = 7  # the largest root mean square pattern difference of a near-duplicate, in thousandths
MEAN, CONTRAST = slice(8, 11), slice(11, 14)  # of red, green and blue
CELLS = slice(14, 64)  # each cell's lowest four bits, which show fine differences but cannot reconstruct the image
MIN_DETAIL, MIN_DETAIL_FRACTION = 0.7, 0.08  # in gray levels, and as a fraction of the contrast
# Different objects on a plain background are more similar than different photographs, so the tolerance
# is interpolated from the fraction of an image that is textured.
TEXTURED_FRACTIONS, TOLERANCES = (0.25, 0.35, 0.55, 0.65, 0.8), (50, 75, 80, 115, 170)
PERMUTATION_COUNT, NEIGHBOR_COUNT = 16, 2
MAX_OUTLIER_FRACTION = 0.1
LARGE_GROUP_SIZE = 10
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
RESIZE_CHUNK_SIZE = 2**18  # values, which fit in the CPU cache


def _build_high_pass() -> np.ndarray:
    """Return the (cells, cells) filter that subtracts the best-fitting quadratic surface, and then a blur."""
    y, x = np.indices((GRID_SIZE, GRID_SIZE)).reshape(2, -1)
    quadratic_basis = np.stack([x**0, x, y, x * x, x * y, y * y], 1)
    blur = np.exp(-((x - x[:, None]) ** 2 + (y - y[:, None]) ** 2) / 2)
    identity = np.eye(GRID_SIZE**2)
    return (identity - quadratic_basis @ np.linalg.pinv(quadratic_basis)) @ (identity - blur / blur.sum(0))


HIGH_PASS = _build_high_pass()
_WINDOW_SPANS = abs(np.arange(GRID_SIZE)[:, None] - np.arange(1, GRID_SIZE - 1)) <= 1
WINDOWS = np.kron(_WINDOW_SPANS, _WINDOW_SPANS).astype(np.float32)  # (cells, windows): each 3×3 block of cells
# The fraction of the total difference that each window may contain. It is higher at the bottom and right
# edges, whose content shifts when a JPEG decoded at a reduced size is rounded up to whole pixels.
_AXIS_FRACTIONS = np.interp(np.arange(GRID_SIZE - 2), (4, 6), (0.36, 0.66))
WINDOW_FRACTIONS = np.maximum.outer(_AXIS_FRACTIONS, _AXIS_FRACTIONS).astype(np.float32).ravel()
HYPERPLANES = get_fixed_bytes("planes", GRID_SIZE**2, 56) - 127.5
DITHER = get_fixed_bytes("dither", GRID_SIZE**2) / 16


def _compute_resize_weights(length: int, size: int) -> np.ndarray:
    """Return the (size, length) weights of antialiased linear interpolation along one axis."""
    offsets = (np.arange(length) + 0.5) * size / length - 0.5 - np.arange(size)[:, None]
    weights = np.maximum(0, 1 - abs(offsets) / max(1, size / length))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _resize_images(images: np.ndarray, size: int) -> np.ndarray:
    """Resize bilinearly with antialiasing: (count, height, width, channels) -> (count, channels, size, size)."""
    count, height, width, channels = images.shape
    vertical, horizontal = _compute_resize_weights(height, size), _compute_resize_weights(width, size).T.copy()
    resized = np.empty((count, channels, size, size), np.float32)
    step = max(1, RESIZE_CHUNK_SIZE // (height * width * channels))
    for start in range(0, count, step):
        rows = vertical @ images[start : start + step].reshape(-1, height, width * channels)
        rows = rows.reshape(-1, size, width, channels).transpose(0, 3, 1, 2)
        resized[start : start + step] = np.ascontiguousarray(rows) @ horizontal
    return resized


def compute_image_signatures(pixels: np.ndarray) -> np.ndarray:
    """Return perceptual hashes: (count, height, width, channels) uint8 -> (count, 64) uint8."""
    thumbnails = _resize_images(pixels, 2 * GRID_SIZE)
    gray = thumbnails[:, 0] if thumbnails.shape[1] == 1 else (thumbnails * LUMA_WEIGHTS[:, None, None]).sum(1)
    inner: np.ndarray = gray[:, 1:, 1:]
    above: np.ndarray = gray[:, :-1, 1:]
    left: np.ndarray = gray[:, 1:, :-1]
    edges = abs(inner - above) + abs(inner - left)
    textured_fraction = (edges > 0.3 * edges.mean((1, 2), keepdims=True)).mean((1, 2))
    pattern = _resize_images(gray[..., None], GRID_SIZE).reshape(-1, GRID_SIZE**2) @ HIGH_PASS
    detail = np.sqrt((pattern**2).mean(1))
    pattern /= np.maximum(detail, MIN_DETAIL)[:, None]
    cells = np.floor(QUANTIZATION_STEPS * pattern + DITHER).astype(np.int16) & 15

    signatures = np.empty((len(pixels), 64), np.uint8)
    signatures[:, KEY] = np.packbits(pattern @ HYPERPLANES > 0, axis=1)
    margin = np.interp(min(pixels.shape[1:3]), (8, 24), (36, 0))  # tiny images are more similar
    signatures[:, TOLERANCE] = np.interp(textured_fraction, TEXTURED_FRACTIONS, TOLERANCES) - margin
    signatures[:, MEAN] = thumbnails.mean((2, 3)).round()
    signatures[:, CONTRAST] = (2 * thumbnails.std((2, 3))).round()
    signatures[:, CELLS] = cells[:, : GRID_SIZE**2 // 2] << 4 | cells[:, GRID_SIZE**2 // 2 :]
    signatures[detail < np.maximum(MIN_DETAIL, MIN_DETAIL_FRACTION * gray.std((1, 2)))] = 0
    return signatures


def _iter_candidate_pairs(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (2, count) pairs of rows with similar keys, for each of several permutations of the key bits.

    Only neighbors in sorted order are paired, so the time is linear however many keys are similar.
    """
    bits = np.unpackbits(signatures[:, KEY], axis=1)
    packed = np.zeros((len(signatures), 8), np.uint8)
    max_distances = 2 + signatures[:, TOLERANCE] // 22  # well above the expected Hamming distance of a near-duplicate
    permutations = get_fixed_bytes("sortings", PERMUTATION_COUNT, bits.shape[1]).argsort(kind="stable")
    for permutation, cells in zip(permutations, signatures[:, CELLS].T[::3], strict=False):
        packed[:, KEY] = np.packbits(bits.take(permutation, axis=1), axis=1)
        packed[:, -1] = cells  # so that equal keys do not have the same neighbors every time
        keys = packed.view(">u8")[:, 0].astype(np.uint64)
        order = keys.argsort(kind="stable")
        keys, sorted_max_distances = keys[order] >> np.uint64(8), max_distances[order]
        for offset in range(1, NEIGHBOR_COUNT + 1):
            matches = np.flatnonzero(np.bitwise_count(keys[offset:] ^ keys[:-offset]) <= sorted_max_distances[offset:])
            yield np.stack([order[matches], order[matches + offset]])


def _is_same_pattern(
    first: np.ndarray,
    second: np.ndarray,
    tolerance_scale: float = 1,
    window_fractions: np.ndarray | np.floating = WINDOW_FRACTIONS,
) -> np.ndarray:
    """Return whether corresponding signatures differ by at most their tolerance times `tolerance_scale`."""
    cells, other_cells = first[:, CELLS], second[:, CELLS]
    # In the top half of a signed byte, a difference wraps around to between -8 and 7 steps.
    steps = np.hstack([(cells & 240) - (other_cells & 240), (cells << 4) - (other_cells << 4)]).view(np.int8) >> 4
    squares = steps * steps  # (pairs, cells)
    total = squares.sum(1, dtype=np.int16)
    stored_tolerance: np.ndarray = np.minimum(first.take(TOLERANCE, 1), second.take(TOLERANCE, 1))  # in thousandths
    tolerance = stored_tolerance * (tolerance_scale * QUANTIZATION_STEPS / 1000)
    is_same = total <= GRID_SIZE**2 * tolerance**2
    # Compression errors are spread out, so a difference in one window is a difference in content.
    window_excess: np.ndarray = squares[is_same] @ WINDOWS - window_fractions * total[is_same, None]
    is_same[is_same] = window_excess.max(1) <= 5 * tolerance_scale
    return is_same


def _is_same_color(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether corresponding signatures have the same colors, up to a small change in brightness."""
    is_same = np.ones(len(first), bool)
    for statistic in MEAN, CONTRAST:
        values: np.ndarray = first[:, statistic].astype(np.float32)
        other_values: np.ndarray = second[:, statistic].astype(np.float32)
        differences = values - other_values
        magnitude = np.maximum(values, other_values).max(1)
        is_same &= (abs(differences).max(1) <= 4 + magnitude / 5) & (np.ptp(differences, axis=1) <= 6 + magnitude / 8)
    return is_same


def group_images(signatures: np.ndarray) -> np.ndarray:
    """Return each image's group of near-duplicates, as the index of the group's first image: (count,)."""
    groups = np.arange(len(signatures), dtype=np.int64)
    rows = np.flatnonzero(signatures[:, TOLERANCE])
    signatures = signatures[rows]
    roots = np.arange(len(rows))
    for candidates in _iter_candidate_pairs(signatures):
        pairs = get_unmerged_pairs(roots, candidates)
        merge_groups(roots, pairs.compress(_is_same_pattern(*signatures[pairs]), axis=1))
    # Near-duplicates all resemble their group's first image. If many do not, the group is a chain of
    # similar images or one shape in several colors, and is discarded.
    sizes = get_group_sizes(roots)
    member_rows = np.flatnonzero(roots != np.arange(len(rows)))
    member, root = signatures[member_rows], signatures[roots[member_rows]]
    is_similar = _is_same_pattern(member, root, 1.4, 1.4 * WINDOW_FRACTIONS) & _is_same_color(member, root)
    # A large group may only share a background, so it gets the strictest limit on local differences.
    is_small: np.ndarray = sizes[member_rows] < LARGE_GROUP_SIZE
    is_similar &= is_small | _is_same_pattern(member, root, 1.4, WINDOW_FRACTIONS.min())
    outlier_counts = np.bincount(roots[member_rows[~is_similar]], minlength=len(rows))
    is_valid = outlier_counts[roots] <= MAX_OUTLIER_FRACTION * sizes
    groups[rows[is_valid]] = rows[roots[is_valid]]
    return groups


def has_near_duplicate(signatures: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return whether each image is in a group with one of the `references`: (count,)."""
    return group_images(np.concatenate([references, signatures]))[len(references) :] < len(references)
