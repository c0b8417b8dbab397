import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset

from nnrmt import Entries, InputError
from nnrmt.data.sources import Anisotropic, Mixture, Recorded, Sphere, Synthetic
from nnrmt.data.task import Recipe, noted_task

X = np.random.default_rng(0).normal(3, np.arange(1, 7), size=(60, 6))
Y = np.arange(60) % 3


@pytest.mark.parametrize(
    "source", [Synthetic(), Synthetic(Entries("uniform")), Sphere(), Anisotropic(), Mixture()]
)
def test_synthetic_rows_have_norm_one_and_do_not_depend_on_the_sizes_drawn(source):
    task, fewer = Recipe(source).make(400, 50, 200, 0), Recipe(source).make(100, 0, 200, 0)
    assert float(task.x.square().sum(1).mean()) == pytest.approx(1, abs=0.05)
    assert torch.equal(task.x[:100], fewer.x)
    assert torch.cdist(task.x, task.x_test).min() > 0.3
    assert not torch.equal(Recipe(source).make(100, 0, 200, 1).x, fewer.x)


def test_anisotropic_columns_and_mixture_centres_have_the_stated_sizes():
    variances = Recipe(Anisotropic(decay=2)).make(20000, 0, 4, 0).x.var(0)
    assert variances / variances[0] == pytest.approx([1, 1 / 4, 1 / 9, 1 / 16], rel=0.06)
    task = Recipe(Mixture(separation=3)).make(20000, 0, 4, 0)
    centre = task.x[task.labels(0, 0)[0][:, 0] > 0].mean(0)
    assert float(centre.norm()) == pytest.approx(3 / 4**0.5, rel=0.03)


def test_synthetic_labels_are_noisy_in_training_alone_and_new_in_each_trial():
    task = Recipe(Synthetic(), noise=0.5).make(4000, 50, 10, 0)
    y, target = task.labels(0, 0)
    beta = torch.linalg.lstsq(task.x_test, target).solution
    assert torch.allclose(task.x_test @ beta, target)
    assert float((y - task.x @ beta).std()) == pytest.approx(0.5, rel=0.05)
    assert not torch.allclose(task.labels(0, 1)[1], target)


def test_a_single_index_target_is_its_link_of_one_direction():
    task = Recipe(Synthetic(), target="single_index", signal=1.0).make(5, 300, 10, 0)
    index = torch.atanh(task.labels(0, 0)[1] * 0.62792873035)
    direction = torch.linalg.lstsq(task.x_test, index).solution
    assert torch.allclose(task.x_test @ direction, index, atol=1e-5)
    assert float(direction.square().sum()) == pytest.approx(10, rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_a_subset_is_seeded_disjoint_and_keeps_its_labels(seed):
    task = Recipe(Recorded(X, Y)).make(10 + 7 * seed, 20, None, seed)
    train, test = task.positions["train_rows"], task.positions["test_rows"]
    assert len({*train, *test}) == len(train) + 20 == 30 + 7 * seed
    assert np.array_equal(task.x, X[train]) and np.array_equal(task.x_test, X[test])
    y, target = task.labels(seed, 0)
    assert np.array_equal(y.argmax(1), Y[train]) and np.array_equal(target.argmax(1), Y[test])
    assert not np.array_equal(Recipe(Recorded(X, Y)).make(len(train), 20, None, 9).x, task.x)


def test_without_n_a_fifth_is_held_out_only_if_a_test_needs_it():
    assert len(Recipe(Recorded(X, Y)).make(None, 1000, None, 0).x_test) == 12
    assert np.array_equal(Recipe(Recorded(X, Y)).make(None, 0, None, 0).x, X)


def test_datasets_give_the_rows_that_arrays_do():
    tensors = TensorDataset(torch.from_numpy(X).view(60, 2, 3), torch.from_numpy(Y))
    tasks = [Recipe(Recorded.of(data, [0, 2])).make(20, 9, None, 3) for data in (tensors, (X, Y))]
    assert torch.equal(tasks[0].x, tasks[1].x) and tasks[0].shape == (2, 3)
    assert np.array_equal(tasks[0].labels(0, 0)[0][:, 0], Y[tasks[0].positions["train_rows"]] - 1)


def test_images_and_endless_datasets_are_read():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield Image.fromarray(torch.randint(255, (5, 4, 3), dtype=torch.uint8).numpy()), "a"

    state = torch.get_rng_state()
    first, again = (Recipe(Recorded.of(Endless())).make(6, 2, None, 0) for _ in range(2))
    assert first.shape == (3, 5, 4) and torch.equal(first.x, again.x)
    assert torch.equal(state, torch.get_rng_state())


def test_preprocessing_is_fitted_on_the_training_rows_alone():
    def made(*steps):
        return Recipe(Recorded(X), steps).make(40, 20, None, 0)

    raw, task = made(), made("centre", "scale")
    mean = raw.x.mean(0)
    size = (raw.x - mean).norm() / 40**0.5
    assert torch.allclose(task.x_test, (raw.x_test - mean) / size)
    white = made("centre", "whiten").x
    assert torch.allclose(white.T @ white / 40, torch.eye(6).double() / 6)
    assert made("standardise").x.var(0, correction=0) == pytest.approx([1 / 6] * 6)
    assert made("unit_norm").x_test.norm(dim=1) == pytest.approx([1] * 20)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (Recipe(Recorded(X[:5])), "more than the 5 rows"),
        (Recipe(Recorded(np.ones((9, 2))), ("centre", "scale")), "all alike"),
        (Recipe(Recorded(X), target="labels"), "has none"),
        (Recipe(Recorded([(X[0], 1)], None, [7])), "no samples with a label"),
        (Recipe(Recorded([np.ones(2), np.ones(3)])), "resize"),
        (Recipe(Recorded([{"image": 1}])), "is a dict"),
        (Recipe(Recorded([np.array([1, np.nan])] * 8)), "sample 0 .* is nan"),
    ],
)
def test_bad_data_is_refused_with_its_cause(recipe, cause):
    with pytest.raises(InputError, match=cause):
        recipe.make(8, 0, None, 0)


def test_classes_that_the_source_declares_need_no_task():
    dataset = TensorDataset(torch.from_numpy(X), torch.arange(60))
    assert not Recipe(Recorded.of(dataset)).make(30, 0, None, 0).is_classification
    dataset.classes = [f"class {i}" for i in range(60)]
    chosen = Recorded(X, np.arange(60) % 6, classes=[1, 2, 3])
    for source in (Recorded.of(dataset), Recorded.of(Subset(dataset, range(40))), chosen):
        assert Recipe(source).make(30, 0, None, 0).is_classification
    assert Recipe(Mixture(components=25)).make(30, 0, 4, 0).is_classification


def test_labels_in_doubt_stop_only_the_study_that_asks_for_them():
    task = Recipe(Recorded(X, Y + 1)).make(None, 0, None, 0)
    assert np.array_equal(task.x, X)
    with pytest.raises(InputError, match=r"data\.task='regression'"):
        task.labels(0, 0)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_notes_of_a_run_tell_how_it_read_its_labels(task):
    assert noted_task(Recipe(Recorded(X, Y + 1), task=task).make(9, 0, None, 0).notes) == task
    assert noted_task(Recipe(Recorded(X)).make(9, 0, None, 0).notes) == "auto"


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, ""])
def test_a_missing_label_is_refused_with_its_row_in_the_source(missing):
    y = [missing if row == 17 else "ab"[row % 2] for row in range(60)]
    for data in (list(zip(X, y, strict=True)), None):
        with pytest.raises(InputError, match=r"row 17 .* missing"):
            Recipe(Recorded(data) if data else Recorded.of((X, y))).make(None, 0, None, 0)


def test_a_table_is_read_by_rows():
    task = Recipe(Recorded.of([pd.DataFrame(X), pd.Series(Y)])).make(None, 0, None, 0)
    assert np.array_equal(task.x, X) and np.array_equal(task.labels(0, 0)[0].argmax(1), Y)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
def test_an_array_gives_what_its_rows_give_one_by_one_and_is_left_alone(dtype, monkeypatch):
    monkeypatch.setattr("nnrmt.data.sources._BLOCK", 40)
    x = (X % 5 // 1).astype(dtype)
    before, rows = x.copy(), TensorDataset(torch.tensor(x), torch.tensor(Y))
    whole, looped = (
        Recipe(Recorded.of(data, [0, 2]), ("centre", "scale")).make(25, 10, None, 1)
        for data in ((x, Y), rows)
    )
    assert whole.x.equal(looped.x) and whole.x_test.equal(looped.x_test)
    assert whole.recorded.equal(looped.recorded) and np.array_equal(x, before)
