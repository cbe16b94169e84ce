"""Compare feature inner products with the exact kernel, computed without landmarks."""

import itertools

import numpy as np
import pytest

from mlkernel import ConvolutionalArcCosine, Stage


def compute_angular_kernel(cosine, degree):
    cosine = np.clip(cosine, -1, 1)
    supplementary_angle = np.pi - np.arccos(cosine)
    sine = np.sqrt(1 - cosine**2)
    return [
        supplementary_angle,
        sine + supplementary_angle * cosine,
        sine * cosine + supplementary_angle * (1 + 2 * cosine**2) / 3,
    ][degree] / np.pi


def make_pooling_matrix(input_length, factor):
    factor = min(factor, input_length)
    if factor == 1:
        return np.eye(input_length)
    centers = np.arange(0, input_length, factor)
    centers = centers - centers.mean() + (input_length - 1) / 2
    distances = abs(np.arange(input_length) - centers[:, None])
    weights = np.exp(-2 * (distances / factor) ** 2) * (distances <= 1.5 * factor)
    return weights / weights.sum(axis=1, keepdims=True)


def compute_exact_kernel(images, stages):
    """Implement docs/convolution.md, storing the inner product of every pair of cells."""
    cell_products = np.einsum("aijc,bklc->aijbkl", images, images)
    for depth, stage in enumerate(stages):
        image_count, height, width = cell_products.shape[:3]
        patch_height, patch_width = np.minimum(stage.patch_size, (height, width))
        row_count = height - patch_height + 1
        column_count = width - patch_width + 1
        windows = [
            np.s_[:, i : i + row_count, j : j + column_count]
            for i, j in itertools.product(range(patch_height), range(patch_width))
        ]
        patch_count = image_count * row_count * column_count
        gram = sum(cell_products[window + window] for window in windows).reshape(
            patch_count, patch_count
        )
        if depth == 0:
            patch_sums = sum(images[window].sum(axis=3) for window in windows).ravel()
            gram -= (
                (1 - 0.1**2)
                * np.outer(patch_sums, patch_sums)
                / (len(windows) * images.shape[3])
            )
        centering = np.eye(patch_count) - 1 / patch_count
        gram = centering @ gram @ centering
        # Whitening by (covariance + ridge)^(-1/2), expressed in inner products only.
        gram = np.linalg.solve(gram + 0.002 * np.trace(gram) * np.eye(patch_count), gram)
        gram += 0.1 * gram.diagonal().mean()
        norms = np.sqrt(gram.diagonal())
        gram = compute_angular_kernel(gram / np.outer(norms, norms), stage.degree)
        row_pooling, column_pooling = map(
            make_pooling_matrix, (row_count, column_count), np.broadcast_to(stage.pooling, 2)
        )
        pooling = np.kron(np.eye(image_count), np.kron(row_pooling, column_pooling))
        shape = image_count, len(row_pooling), len(column_pooling)
        cell_products = (pooling @ gram @ pooling.T).reshape(shape + shape)
    return np.einsum("aijbij->ab", cell_products)


def compute_relative_error(images, stages):
    model = ConvolutionalArcCosine(None, stages, random_state=0)
    features = model.fit_transform(images)
    expected = compute_exact_kernel(images, stages)
    return np.linalg.norm(features @ features.T - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize(
    ("shape", "patches_and_poolings"),
    [
        ((6, 6, 1), [(3, 2)]),
        ((6, 7, 3), [((2, 3), (3, 1))]),
        ((1, 20, 2), [(4, 3)]),
        ((6, 7, 1), [(2, 2), (2, 2)]),
        ((1, 24, 1), [(3, 1), (2, 3), (2, 4)]),
    ],
)
def test_feature_inner_products_converge_to_exact_kernel(shape, patches_and_poolings, degree):
    images = np.random.default_rng(0).random((6, *shape))
    errors = [
        compute_relative_error(
            images,
            [
                Stage(patch, degree, landmark_count, pool)
                for patch, pool in patches_and_poolings
            ],
        )
        for landmark_count in (2, 8, 24, 200)  # 200 exceeds the number of patches
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 1e-3 < 0.02 < errors[0]


def test_features_match_exact_kernel_with_duplicate_patches():
    images = np.zeros((8, 6, 6, 1))
    for index, image in enumerate(images):
        image[index % 4 :, index // 2 : 5] = 1
    assert compute_relative_error(images, [Stage(2, n_landmarks=50)]) < 1e-3
