"""ConvolutionalArcCosine compared with its matrix products alone, and with a small CNN."""

import math
import time
from functools import partial

import numpy as np
from harness import (
    is_installed,
    load_images,
    main,
    measure_seconds,
    record_target_status,
    report_time_ratio,
)
from sklearn.pipeline import make_pipeline

from mlkernel import ConvolutionalArcCosine, KernelMachine, Stage, datasets
from mlkernel._features.convolution.embedding import StageNetwork
from mlkernel._runtime.runtime import open_runtime
from mlkernel._utils.arrays import split_range

IMAGE_SHAPE = (28, 28)
FASHION_STAGES = [Stage(3, n_landmarks=32), Stage(3, n_landmarks=128)]
TRAINING_ROW_COUNTS = [2000, 6000, 20_000, 60_000]
# (output channels of the first convolution, epoch count)
CNN_CONFIGURATIONS = [(16, 0.25), (16, 1), (16, 2), (16, 5), (32, 5)]
BATCH_SIZE = 64
# Learning rates of 0.002 and 0.015, and a batch size of 128, gave the same validation accuracy.
MAX_LEARNING_RATE = 0.005


def time_matrix_products(model, X):
    """Return the seconds of the transform's matrix products alone, at the best batch size."""
    network = StageNetwork(model.embeddings_, model.image_shape_, X.dtype.name)
    products = []
    for stage in network.stage_maps:
        patch_grid_shape = stage.geometry.position_shape
        output_grid_shape = stage.geometry.output_shape[:2]
        products += [
            (math.prod(patch_grid_shape), stage.whitening),
            (math.prod(patch_grid_shape), stage.landmarks.T),
            (math.prod(output_grid_shape), stage.projection),
        ]

    def run_products(left_operands, batch_size):
        def multiply_batch(batch):
            for left, (rows_per_image, right) in zip(left_operands, products, strict=True):
                left[: rows_per_image * (batch.stop - batch.start)] @ right

        open_runtime().map(multiply_batch, split_range(len(X), batch_size))

    times = []
    for batch_size in 4, 16, 64:
        left_operands = [
            np.ones((rows_per_image * batch_size, len(right)), X.dtype)
            for rows_per_image, right in products
        ]
        run_batches = partial(run_products, left_operands, batch_size)
        times.append(measure_seconds(run_batches, 2, warm_up=False)[0])
    return min(times)


def time_transform(data_directory):
    fashion = load_images("fashion_mnist", data_directory, 4000)[0]
    convex = datasets.load_larochelle("convex", data_directory).X_train[:4000]
    draw_uniform = np.random.default_rng(0).random
    cases = [
        ("Fashion-MNIST", fashion, IMAGE_SHAPE, "float32"),
        ("Fashion-MNIST", fashion, IMAGE_SHAPE, "float64"),
        ("Fashion-MNIST, 3 x 3 patches", fashion, IMAGE_SHAPE, "float32", FASHION_STAGES),
        ("convex", convex, IMAGE_SHAPE, "float32"),
        ("color noise", draw_uniform((100, 224, 224, 3)), (224, 224, 3), "float32"),
        ("1-D noise", draw_uniform((4000, 1000)), (1000,), "float32"),
    ]
    for name, X, shape, dtype, *stages in cases:
        X = X.astype(dtype)
        model = ConvolutionalArcCosine(shape, *stages, random_state=0).fit(X)
        mlkernel_seconds = measure_seconds(partial(model.transform, X))[0]
        description = f"{len(X)} of {name}, {shape}, {dtype}"
        report_time_ratio(
            description,
            mlkernel_seconds,
            "products",
            time_matrix_products(model, X),
            max_time_ratio=2,
        )


def measure_default_errors(data_directory):
    digits = datasets.load_mnist(data_directory)
    X = datasets.add_noise(np.vstack([digits.X_train, digits.X_test]), random_state=0)
    y = np.concatenate([digits.y_train, digits.y_test])
    noisy_digits = X[:12_000], y[:12_000], X[-50_000:], y[-50_000:]
    for name, data, max_error in [
        ("convex", datasets.load_larochelle("convex", data_directory), 8.5),
        ("mnist-back-rand, regenerated", noisy_digits, 6.3),
    ]:
        elapsed, error = measure_seconds(
            partial(compute_pipeline_error, None, *data), 1, warm_up=False
        )
        status_text = record_target_status(name, error <= max_error)
        print(f"  {name}: {error:.2f}% (target {max_error}: {status_text}), {elapsed:.0f} s")


def compute_pipeline_error(stages, X, y, X_test, y_test):
    transformer = ConvolutionalArcCosine(IMAGE_SHAPE, stages, random_state=0)
    pipeline = make_pipeline(transformer, KernelMachine()).fit(X, y)
    return 100 * (1 - pipeline.score(X_test, y_test))


def time_pipeline(data_directory):
    """Time fitting and predicting Fashion-MNIST for each of `TRAINING_ROW_COUNTS`."""
    X, y, *test_data = datasets.load_fashion_mnist(data_directory)
    compute_pipeline_error(FASHION_STAGES, X[:500], y[:500], X[:500], y[:500])
    for row_count in TRAINING_ROW_COUNTS:
        start = time.perf_counter()
        error = compute_pipeline_error(FASHION_STAGES, X[:row_count], y[:row_count], *test_data)
        print(f"  {row_count} rows: {error:.2f}% in {time.perf_counter() - start:.1f} s")


def time_cnn(data_directory):
    """Time training and predicting Fashion-MNIST for each of `CNN_CONFIGURATIONS`."""
    if not is_installed("torch"):
        return
    data = datasets.load_fashion_mnist(data_directory)
    for width, epochs in CNN_CONFIGURATIONS:
        compute_cnn_error(width, 1, *(array[:1000] for array in data))
        start = time.perf_counter()
        error = compute_cnn_error(width, epochs, *data)
        elapsed = time.perf_counter() - start
        print(f"  width {width}, {epochs} epochs: {error:.2f}% in {elapsed:.1f} s")


def compute_cnn_error(width, epochs, X, y, X_test, y_test):
    """Return the test error (%) of 2 convolutions and 2 dense layers after one-cycle AdamW."""
    import torch
    from torch import nn

    def make_block(in_channels, out_channels):
        # Pooling first reduces the input of the slow subsequent layers by a factor of 4.
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        return convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU()

    torch.manual_seed(0)
    network = nn.Sequential(
        *make_block(1, width),
        *make_block(width, 2 * width),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, 128, bias=False),
        nn.BatchNorm1d(128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)
    X, X_test = (torch.from_numpy(rows).view(-1, 1, *IMAGE_SHAPE) for rows in (X, X_test))
    y = torch.from_numpy(y)
    row_order = torch.cat([torch.randperm(len(X)) for _ in range(math.ceil(epochs))])
    batches = row_order[: int(epochs * len(X))].split(BATCH_SIZE)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(X[batch]), y[batch]).backward()
        optimizer.step()
        scheduler.step()
    network.eval()
    with torch.inference_mode():
        logits = torch.cat([network(rows) for rows in X_test.split(BATCH_SIZE)])
    return 100 * np.mean(logits.argmax(dim=1).numpy() != y_test)


if __name__ == "__main__":
    main([time_transform, measure_default_errors, time_pipeline, time_cnn])
