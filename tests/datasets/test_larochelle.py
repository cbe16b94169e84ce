import zipfile

import numpy as np
import pytest

from mlkernel.datasets import load_larochelle

COLUMN_MAJOR_DATASETS = ["mnist-back-rand", "mnist-back-image"]
ROW_MAJOR_DATASETS = [
    "convex",
    "rectangles",
    "rectangles-image",
    "mnist-basic",
    "mnist-rot",
    "mnist-rot-back-image",
]

EQUIVALENT_FORMATS = {
    "windows line ends": lambda text: text.replace("\n", "\r\n"),
    "old mac line ends": lambda text: text.replace("\n", "\r"),
    "byte order mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("   ", "\t"),
    "single spaces": lambda text: text.replace("   ", " "),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "trailing blank lines": lambda text: text + "\n  \n\n",
    "blank lines between": lambda text: text.replace("\n", "\n\n"),
    "no last line end": str.rstrip,
    "header": lambda text: "#size: 4 785\n" + text,
    "short numbers": lambda text: text.replace("0.0000000e+00", "0"),
}

LINE_LENGTH = 785 * 16 + 1
CORRUPTIONS_BY_MESSAGE = {
    "0 rows instead of 4": lambda text: "",
    "3 rows instead of 4": lambda text: text[:-LINE_LENGTH],
    "more than 4 rows": lambda text: text + text,
    "line 4, 780 values": lambda text: text[: -16 * 5 - 1],
    "line 2, 786 values": lambda text: text[:LINE_LENGTH] + "0" + text[LINE_LENGTH:],
    "line 1, .*'<html>'": lambda text: "<html>\n" + text,
    "line 3, .*'0,5'": lambda text: "\n\n0,5" + text[16:],
    "line 1, the pixel nan": lambda text: "nan" + text[16:],
    "line 1, the pixel 255": lambda text: "255" + text[16:],
    "line 1, the pixel -1": lambda text: "-1" + text[16:],
    "line 4, the label 2": lambda text: text[:-16] + "2",
    "line 4, the label 0.5": lambda text: text[:-16] + "0.5",
}


def rewrite_file(path, transform_text):
    path.write_bytes(transform_text(path.read_text()).encode())


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ROW_MAJOR_DATASETS + COLUMN_MAJOR_DATASETS)
def test_load_larochelle_returns_row_major_images(
    name, zipped, write_larochelle, input_directory
):
    written = write_larochelle(name, zipped=zipped, by_columns=name in COLUMN_MAJOR_DATASETS)
    written.assert_equals(load_larochelle(name, str(input_directory)))


@pytest.mark.parametrize("subdirectory", [".", "convex"])
def test_load_larochelle_finds_members_in_directory_or_subdirectory(
    subdirectory, write_larochelle, input_directory
):
    written = write_larochelle()
    (input_directory / subdirectory).mkdir(exist_ok=True)
    for path in written.files:
        path.rename(input_directory / subdirectory / path.name)
    written.assert_equals(load_larochelle("convex", input_directory))


@pytest.mark.parametrize("format_name", EQUIVALENT_FORMATS)
def test_load_larochelle_parses_equivalent_text_formats(
    format_name, write_larochelle, input_directory
):
    written = write_larochelle()
    for path in written.files:
        rewrite_file(path, EQUIVALENT_FORMATS[format_name])
    written.assert_equals(load_larochelle("convex", input_directory))


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_load_larochelle_rejects_malformed_text_without_caching(
    message, write_larochelle, input_directory, cache_directory
):
    rewrite_file(write_larochelle().files[0], CORRUPTIONS_BY_MESSAGE[message])
    with pytest.raises(ValueError, match=f"convex_train.amat.*{message}.*new copy"):
        load_larochelle("convex", input_directory)
    assert not cache_directory.exists()


def test_corrupted_zip_is_rejected_or_loaded_correctly(write_larochelle, input_directory):
    written = write_larochelle(zipped=True)
    (path,) = written.files
    data = path.read_bytes()
    errors = []
    # Corrupt each byte of the first header and the central directory, and every 499th other.
    for byte_index in [*range(50), *range(50, len(data), 499), *range(-160, 0)]:
        corrupted = bytearray(data)
        corrupted[byte_index] ^= 0xFF
        path.write_bytes(corrupted)
        try:
            written.assert_equals(load_larochelle("convex", input_directory))
        except ValueError as error:
            errors.append(str(error))
    assert errors
    assert all("convex.zip" in error and "new copy" in error for error in errors)


def test_load_larochelle_rejects_truncated_zip(write_larochelle, input_directory):
    (path,) = write_larochelle(zipped=True).files
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"convex\.zip is truncated"):
        load_larochelle("convex", input_directory)


def test_load_larochelle_rejects_zip_with_missing_member(input_directory):
    with zipfile.ZipFile(input_directory / "convex.zip", "w") as archive:
        archive.writestr("convex_train.amat", "")
    with pytest.raises(ValueError, match=r"convex\.zip.*lacks 50k/convex_test\.amat"):
        load_larochelle("convex", input_directory)


def test_load_larochelle_error_names_missing_files(
    write_larochelle, input_directory, download_server
):
    write_larochelle().files[1].unlink()
    with pytest.raises(FileNotFoundError, match=r"its 50k/convex_test\.amat\. Put"):
        load_larochelle("convex", input_directory)
    with pytest.raises(FileNotFoundError, match=r"absent.*rectangles_images\.zip"):
        load_larochelle("rectangles-image", input_directory / "absent")
    assert download_server.n_downloads == 0


def test_load_larochelle_error_lists_valid_names(input_directory):
    with pytest.raises(ValueError, match=r"mnist-basic.*got 'mnist'"):
        load_larochelle("mnist", input_directory)


@pytest.mark.usefixtures("data_directory")  # shares the cache, so the files are parsed once
def test_original_rectangles_orientation_matches_labels(require_data_file):
    X, y, X_test, y_test = load_larochelle("rectangles", require_data_file("rectangles.zip"))
    assert (len(X), len(X_test)) == (1200, 50_000)
    images = np.vstack([X, X_test]).reshape(-1, 28, 28)
    is_tall = images.any(axis=2).sum(axis=1) > images.any(axis=1).sum(axis=1)
    np.testing.assert_array_equal(is_tall, np.hstack([y, y_test]))
