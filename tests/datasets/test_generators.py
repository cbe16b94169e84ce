import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats
from scipy.spatial import ConvexHull

from mlkernel.datasets import (
    add_noise,
    add_photographs,
    make_convex,
    make_rectangles,
    make_rectangles_image,
    rotate,
)

GENERATORS = [make_convex, make_rectangles, make_rectangles_image]
VARIATIONS = [add_noise, add_photographs, rotate]
BLACK_IMAGES = np.zeros((300, 784))


def make_random_pixels(shape, low=0, high=256):
    return np.random.default_rng(0).integers(low, high, shape, dtype=np.uint8)


def find_bounding_boxes(X):
    """Return each image's bounding box as top, left, height and width."""
    box_slices = [ndimage.find_objects(image)[0] for image in X.reshape(-1, 28, 28).astype(int)]
    return np.array(
        [(a.start, b.start, a.stop - a.start, b.stop - b.start) for a, b in box_slices]
    )


def is_convex(image):
    """Return True if the convex hull (Qhull) of the white pixels contains no black pixel."""
    facets = ConvexHull(np.argwhere(image), qhull_options="QJ").equations
    is_outside_facet = np.argwhere(image == 0) @ facets[:, :2].T + facets[:, 2] > 1e-6
    return is_outside_facet.any(axis=1).all()


@pytest.mark.parametrize("n_samples", [1, 2, 2049])
@pytest.mark.parametrize("make_dataset", GENERATORS)
def test_generators_return_expected_shapes_dtypes_and_class_balance(make_dataset, n_samples):
    X, y = make_dataset(n_samples, random_state=0)
    assert (X.shape, X.dtype, y.dtype) == ((n_samples, 784), np.float32, np.int64)
    assert 0 <= X.min() < X.max() <= 1
    assert y.sum() == n_samples // 2


@pytest.mark.parametrize("make_dataset", GENERATORS)
def test_generators_are_deterministic_given_random_state(make_dataset):
    seeds = 1, np.random.RandomState(1), 2
    first, same_seed, other_seed = (
        np.column_stack(make_dataset(20, random_state=s)) for s in seeds
    )
    np.testing.assert_array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


@pytest.mark.parametrize("n_samples", [0, -1, 2.5, "10"])
@pytest.mark.parametrize("make_dataset", GENERATORS)
def test_generators_reject_invalid_n_samples(make_dataset, n_samples):
    with pytest.raises((ValueError, TypeError), match="n_samples"):
        make_dataset(n_samples)


def test_make_convex_labels_match_convex_hull():
    X, y = make_convex(2200, random_state=0)
    assert [is_convex(image) for image in X.reshape(-1, 28, 28)] == list(y == 1)


def test_make_convex_has_no_area_or_orientation_bias():
    X, y = make_convex(8000, random_state=0)
    assert X[y == 1].sum(axis=1).min() == 20
    assert X[y == 1].mean() == pytest.approx(X[y == 0].mean(), abs=0.03)
    for label in 0, 1:
        mean = X[y == label].mean(axis=0).reshape(28, 28)
        for mirrored in mean.T, mean[::-1], mean[:, ::-1]:
            np.testing.assert_allclose(mean, mirrored, atol=0.05)


def test_make_rectangles_draws_outlines_of_all_sizes_and_positions():
    X, y = make_rectangles(5000, random_state=0)
    top, left, height, width = find_bounding_boxes(X).T
    np.testing.assert_array_equal(y, height > width)
    assert set(height) == set(width) == set(range(4, 29))
    assert abs(height - width).min() == 3
    assert set(top[height == 24]) == set(left[width == 24]) == set(range(5))
    for image, (row, column, h, w) in zip(
        X.reshape(-1, 28, 28), find_bounding_boxes(X), strict=True
    ):
        outline = np.pad(np.zeros((h - 2, w - 2)), 1, constant_values=1)
        assert np.array_equal(image[row : row + h, column : column + w], outline)


def test_make_rectangles_image_samples_interior_and_background_separately(input_directory):
    # The least significant bit of a pixel identifies its source photograph.
    Image.fromarray(make_random_pixels((40, 40)) | 1).save(input_directory / "odd.png")
    Image.fromarray(make_random_pixels((40, 40)) & 254).save(input_directory / "even.png")
    X, y = make_rectangles_image(2000, photographs=input_directory, random_state=0)
    is_odd = np.rint(X * 255) % 2 == 1
    odd_corner_fraction = is_odd.reshape(-1, 28, 28)[:, ::27, ::27].mean(axis=(1, 2))
    is_inside = is_odd != (odd_corner_fraction > 0.5)[:, None]
    is_visible = is_inside.any(axis=1) & (odd_corner_fraction != 0.5)
    assert 0.4 < is_visible.mean() < 0.6
    _, _, height, width = find_bounding_boxes(is_inside[is_visible]).T
    np.testing.assert_array_equal(is_inside[is_visible].sum(axis=1), height * width)
    np.testing.assert_array_equal(y[is_visible], height > width)
    assert (min(height), min(width), min(abs(height - width))) == (10, 10, 5)
    assert 784 / 4 <= min(height * width) < max(height * width) <= 784 * 3 / 4


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"), [("f4", "f4"), ("f8", "f8"), ("u1", "f8"), (bool, "f8")]
)
@pytest.mark.parametrize("apply_variation", VARIATIONS)
def test_variations_return_deterministic_float_copies(
    apply_variation, input_dtype, expected_dtype
):
    X = make_convex(10, random_state=0)[0].astype(input_dtype)
    X.flags.writeable = False
    first, same_seed, other_seed = (apply_variation(X, random_state=seed) for seed in (1, 1, 2))
    assert (first.shape, first.dtype) == (X.shape, expected_dtype)
    assert 0 <= first.min() < first.max() <= 1
    np.testing.assert_array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (BLACK_IMAGES + 255, "Divide 8-bit pixels by 255"),
        (BLACK_IMAGES - 1, "between 0 and 1"),
        (BLACK_IMAGES + np.nan, "NaN"),
        (BLACK_IMAGES[:, :64], "784 columns"),
        (BLACK_IMAGES[:0], "0 sample"),
    ],
)
@pytest.mark.parametrize("apply_variation", VARIATIONS)
def test_variations_reject_invalid_images(apply_variation, X, message):
    with pytest.raises(ValueError, match=message):
        apply_variation(X)


@pytest.mark.parametrize("add_background", [add_noise, add_photographs])
def test_backgrounds_are_merged_by_elementwise_maximum(add_background):
    X = make_random_pixels(BLACK_IMAGES.shape) / 255
    expected = np.maximum(X, add_background(BLACK_IMAGES, random_state=0))
    np.testing.assert_array_equal(add_background(X, random_state=0), expected)


def test_add_noise_is_uniformly_distributed():
    assert (
        stats.kstest(add_noise(BLACK_IMAGES, random_state=0).ravel(), "uniform").pvalue > 0.01
    )


def test_rotate_matches_scipy():
    X = make_random_pixels(BLACK_IMAGES.shape) / 255
    angles = np.random.RandomState(0).uniform(0, 360, len(X))
    expected = [
        ndimage.rotate(image, angle, reshape=False, order=1, mode="grid-constant")
        for image, angle in zip(X.reshape(-1, 28, 28), angles, strict=True)
    ]
    rotated = rotate(X, random_state=0).reshape(-1, 28, 28)
    np.testing.assert_allclose(rotated, expected, atol=1e-9)


def test_add_photographs_samples_exactly_the_high_variance_windows(input_directory):
    photograph = np.hstack([make_random_pixels((30, 28)), np.full((30, 30), 128, np.uint8)])
    Image.fromarray(photograph).save(input_directory / "half flat.PNG")
    Image.new("L", (50, 50)).save(input_directory / "flat.png")
    Image.fromarray(make_random_pixels((20, 50))).save(input_directory / "too small.png")
    (input_directory / "notes.txt").write_text("Not a photograph.")
    (input_directory / "._half flat.PNG").write_text("What macOS leaves beside a file.")
    windows = [photograph[i : i + 28, j : j + 28] / 255 for i, j in np.ndindex(3, 31)]
    X = add_photographs(np.zeros((2000, 784)), photographs=input_directory, random_state=0)
    assert {x.tobytes() for x in X} == {w.tobytes() for w in windows if w.var() > 0.01}


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "16 bits", "sideways"])
def test_add_photographs_converts_all_image_modes_to_same_grayscale(mode, input_directory):
    pixels = make_random_pixels((28, 28))
    exif = Image.Exif()
    if mode == "16 bits":
        image = Image.fromarray(pixels.astype(np.uint16) * 257)
    elif mode == "sideways":
        image = Image.fromarray(np.rot90(pixels))
        exif[0x0112] = 6
    else:
        image = Image.fromarray(pixels).convert(mode)
    image.save(input_directory / "photograph.png", exif=exif)
    X = add_photographs(BLACK_IMAGES[:1], photographs=input_directory)
    np.testing.assert_array_equal(X[0], pixels.ravel() / 255)


def test_add_photographs_rejects_missing_low_contrast_or_truncated_files(input_directory):
    with pytest.raises(FileNotFoundError, match="not a directory with photographs"):
        add_photographs(BLACK_IMAGES, photographs=input_directory)
    Image.fromarray(make_random_pixels((50, 50), 100, 110)).save(input_directory / "fog.png")
    with pytest.raises(ValueError, match="more contrast"):
        add_photographs(BLACK_IMAGES, photographs=input_directory)
    (input_directory / "cut.png").write_bytes((input_directory / "fog.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cut\.png is not a readable image"):
        add_photographs(BLACK_IMAGES, photographs=input_directory)
