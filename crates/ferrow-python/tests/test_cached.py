"""`ferrow.cached` within one process: what it gives, and when it computes."""

import copy
import functools
import multiprocessing
import os
import pickle
import random
import threading
import warnings

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from ramps import PROBES, Calls, Ramps, firsts
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

import ferrow
from ferrow._inputs.randomness import State

pytestmark = pytest.mark.filterwarnings("error::ferrow.CacheWarning")


def test_a_row_is_computed_once_and_a_second_job_computes_only_probes(tmp_path):
    ramps = Ramps(tmp_path)
    train = ferrow.cached(ramps)
    assert firsts(train) == firsts(train, shuffle=True) == list(range(40))
    assert ramps.log.take().total() == 40 + PROBES
    assert firsts(ferrow.cached(Ramps(tmp_path))) == list(range(40))
    assert ramps.log.take().total() == PROBES
    assert (train.cache.name, len(train.cache)) == ("Ramps", 40)


def test_it_is_indexed_like_a_list(tmp_path):
    train = ferrow.cached(Ramps(tmp_path))
    for index in (39, -1, np.int64(-1), np.uint8(39), torch.tensor(39)):
        assert train[index][1] == 39
    assert [label for _, label in train] == list(range(40))
    assert [label for _, label in train.__getitems__(np.array([3, -40, 3]))] == [3, 0, 3]
    assert train.__getitems__([]) == []
    assert list(ferrow.cached([])) == []
    assert list(ferrow.cached([None])) == [None]


def test_any_other_index_means_what_it_means_to_the_data_set():
    rows = np.arange(20).reshape(10, 2)
    train = ferrow.cached(rows)
    for index in (slice(2), [1, 3], (2, 1), torch.tensor([1, 2])):
        assert np.array_equal(train[index], rows[index])
    with pytest.raises(IndexError, match="out of bounds"):
        train[10]
    sized = ferrow.cached(Calls(lambda index: index, 10), transform=repr)
    assert sized.__getitems__([3, "cat", 1000]) == ["3", "'cat'", "1000"]


def test_it_is_a_torch_data_set():
    train = ferrow.cached([1, 2])
    assert isinstance(train, torch.utils.data.Dataset) and isinstance(train, ferrow.CachedDataset)
    assert list(train + train) == [1, 2, 1, 2]


def test_a_row_that_cannot_be_stored_is_computed_each_time_with_one_warning():
    train = ferrow.cached(Calls(lambda index: {"extra": abs if index in (13, 14) else index}))
    with pytest.warns(ferrow.CacheWarning, match=r"row\['extra'\]") as said:
        assert [list(train)[13] for _ in range(2)] == [{"extra": abs}] * 2
    assert len(said) == 1 and len(train.cache) == 38
    with pytest.warns(ferrow.CacheWarning, match="is not cached, because ferrow cannot store"):
        assert list(ferrow.cached([abs])) == [abs]


def test_what_is_no_data_set_is_refused():
    for wrong in (3, "a/folder", DataLoader([1]), datasets.DatasetDict()):
        with pytest.raises(TypeError, match="data set"):
            ferrow.cached(wrong)
    with pytest.raises(TypeError, match="name must be a str"):
        ferrow.cached([1], torch.relu)
    with pytest.raises(TypeError, match="transform must be callable"):
        ferrow.cached([1], transform=[torch.relu])


def test_an_image_folder_gives_what_it_gives_uncached_from_the_same_seed(photos):
    decode = [transforms.Resize((8, 8)), transforms.ToTensor()]
    flip = transforms.RandomHorizontalFlip()

    def epochs(make):
        torch.manual_seed(1)
        dataset = make()
        assert dataset.classes == ["cat", "dog"]
        return [batch for _ in range(3) for batch in DataLoader(dataset, 4, shuffle=True)]

    plain = epochs(lambda: ImageFolder(photos, transforms.Compose([*decode, flip])))
    cached = epochs(
        lambda: ferrow.cached(ImageFolder(photos, transforms.Compose(decode)), "a", flip)
    )
    torch.testing.assert_close(cached, plain, rtol=0, atol=0)


def test_transforms_get_the_first_element_and_then_the_row():
    def run(row):
        return ferrow.cached([row], transform=lambda x: ("t", x), row_transform=lambda x: {0: x})[0]

    assert run((1, 2)) == {0: (("t", 1), 2)}
    assert run([1, 2]) == {0: [("t", 1), 2]}
    assert run({"a": 1}) == {0: ("t", {"a": 1})}


def test_a_row_may_be_changed_in_place():
    tensors = TensorDataset(torch.zeros(20, 3))
    train = ferrow.cached(tensors, transform=lambda row: row.add_(1))
    for _ in ("miss", "hit"):
        assert [row.tolist() for (row,) in train.__getitems__([1, 1])] == [[1, 1, 1]] * 2
    assert not ferrow.cached(tensors)[1][0].any() and not tensors.tensors[0].any()


def test_it_goes_inside_and_around_torchs_own_wrappers(tmp_path):
    inner = ferrow.cached(Ramps(tmp_path))
    parts = random_split(inner, [30, 10])
    assert firsts(ConcatDataset(parts)) == list(range(40))
    assert firsts(ferrow.cached(Subset(inner, [5, 7]))) == [5, 7]
    assert firsts(ferrow.cached(Subset(inner, [5, 9]))) == [5, 9]
    assert firsts(copy.deepcopy(inner)) == list(range(40))
    assert inner.log.take()[20] == 1


def test_a_hugging_face_data_set_keeps_its_rows_and_its_columns():
    texts = datasets.Dataset.from_dict({"text": ["a", "bc"], "ids": [[1], [2, 3]]})
    train = ferrow.cached(texts)
    assert list(train) == list(texts)
    assert list(train["text"]) == ["a", "bc"] and train.column_names == ["text", "ids"]
    texts.set_format("torch")
    assert train[1]["ids"].tolist() == [2, 3]


def test_an_exception_reaches_the_caller_and_spoils_nothing():
    def row(index):
        if index in (0, 13):
            raise OSError(f"image {index} is truncated")
        return index

    train = ferrow.cached(Calls(row))
    for index in (0, 13, 13):
        with pytest.raises(OSError, match=f"image {index} is truncated"):
            train.__getitems__([12, index, 14])
    assert train.__getitems__([12, 14]) == [12, 14]


def test_a_variable_that_changes_after_wrapping_is_followed_and_the_old_rows_stay(monkeypatch):
    def job(scale):
        monkeypatch.setenv("SCALE", str(scale))
        return ferrow.cached(Calls(lambda index: index * int(os.getenv("SCALE"))), name="train")

    old = job(1)
    assert list(old) == list(range(40))
    assert list(job(2)) == list(old) == list(range(0, 80, 2))
    assert len(job(1).cache) == 40


def test_a_change_after_wrapping_moves_to_other_rows(tmp_path):
    ramps = Ramps(tmp_path)
    train = ferrow.cached(Subset(ramps, range(40)))
    assert train[1][0][0] == 1
    ramps.scale = 2
    assert firsts(train) == firsts(train, num_workers=1) == list(range(0, 80, 2))
    ramps.scale = 3
    assert firsts(train, num_workers=1) == list(range(0, 120, 3))
    train.indices = [4]
    assert firsts(train) == [12]
    assert firsts(ferrow.cached(Subset(Ramps(tmp_path), range(40)))) == list(range(40))


def test_a_label_that_is_mended_after_wrapping_is_seen_by_the_next_workers():
    labels = [0] * 1000
    loader = DataLoader(ferrow.cached(labels), 1000, num_workers=1)
    assert next(iter(loader)).sum() == 0
    labels[123] = 7
    assert next(iter(loader)).sum() == 7


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_an_order_that_is_reversed_in_place_between_epochs_is_followed(kind):
    order = kind(range(1000))
    train = ferrow.cached(Subset(range(1000), order))
    assert train[1] == 1
    order[:] = kind(range(999, -1, -1))
    assert train[1] == 998


def test_a_copy_that_is_changed_leaves_the_rows_of_the_original_alone(tmp_path):
    train = ferrow.cached(Ramps(tmp_path))
    held_out = copy.deepcopy(train)
    held_out.scale = 2
    assert firsts(held_out) == list(range(0, 80, 2))
    assert firsts(train) == list(range(40))


def test_a_frame_or_a_set_that_is_changed_in_place_is_followed():
    frame, hidden = pd.DataFrame({"name": "a", "label": range(40)}), set()
    train = ferrow.cached(Calls(lambda i: -1 if i in hidden else int(frame.label[i])))
    cache = train.cache
    assert list(train) == list(range(40)) and train.cache is cache
    frame["label"] = frame.label * 10
    assert train[3] == 30
    frame.loc[:, "label"] = 7
    assert train[3] == 7
    hidden.add(3)
    assert train[3] == -1


@pytest.mark.parametrize("kind", ["tensor", "Value"])
def test_an_epoch_in_shared_memory_reaches_persistent_workers(kind):
    tensor, value = torch.zeros((), dtype=int).share_memory_(), multiprocessing.Value("q")
    train = ferrow.cached(Calls(lambda index: index + int(tensor) + value.value))
    loader = DataLoader(train, None, num_workers=1, persistent_workers=True)
    assert list(loader) == list(range(40))
    tensor.fill_(1000) if kind == "tensor" else setattr(value, "value", 1000)
    assert list(loader) == list(range(1000, 1040))


def test_a_data_set_that_never_stops_changing_is_bypassed(tmp_path):
    train = ferrow.cached(Ramps(tmp_path))
    with pytest.warns(ferrow.CacheWarning, match="changes from each read to the next"):
        for train.scale in range(2, 30):
            assert train[1][0][0] == train.scale
    assert train.cache is None


def test_a_pickle_from_an_earlier_job_is_fingerprinted_again(tmp_path):
    (tmp_path / "row").write_text("old")
    saved = pickle.dumps(ferrow.cached(Calls(functools.partial(read_row, tmp_path / "row"))))
    (tmp_path / "row").write_text("new")
    assert set(pickle.loads(saved)) == {"new"}


def read_row(path, _):
    return path.read_text()


def test_a_named_version_decides_alone(tmp_path):
    def job(scale, **naming):
        return firsts(ferrow.cached(Ramps(tmp_path, rows=3, scale=scale), **naming))

    assert job(1, name="train", version=1) == job(2, name="train", version="1") == [0, 1, 2]
    assert job(2, name="train", version=2) == [0, 2, 4]
    assert job(1, version=1) != job(2, version=1)


class Counting:
    def __init__(self):
        self.calls, self.seen, self.table = 0, [], None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if self.table is None:
            self.table = np.arange(40)
        self.calls += 1
        self.seen.append(index)
        return self.table[index]


def test_what_a_data_set_notes_as_it_works_is_no_change():
    counting = Counting()
    train, held_out = ferrow.cached(counting), ferrow.cached(counting)
    assert list(train) == list(held_out) == list(train) == list(range(40))
    assert counting.calls == 40
    counting.table = None
    assert len(ferrow.cached(counting).cache) == 40


def test_a_memo_that_fills_as_rows_are_computed_is_no_change(tmp_path):
    def row(index):
        memo[index] = memo[index] or ramps[index]
        return memo[index]

    memo, ramps = [None] * 1000, Ramps(tmp_path)
    train = ferrow.cached(Calls(row, 1000))
    cache = train.cache
    assert firsts(train) == firsts(train, num_workers=1) == list(range(1000))
    assert train.cache is cache and ramps.log.take().total() == 1000 + PROBES


class OpensLazily:
    """As data sets do so that each worker has a file position of its own."""

    def __init__(self, path):
        self.path, self.file, self.is_open = path, None, False
        self.files, self.local = {}, threading.local()

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if not self.is_open:
            self.file, self.is_open = open(self.path, "rb"), True  # noqa: SIM115
            self.files["only"] = self.local.file = self.file
        self.local.file.seek(index)
        return self.files["only"].read(1)[0]


def test_probes_leave_no_file_open_for_workers_to_share(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(200)))
    lazy = OpensLazily(tmp_path / "rows")
    train = ferrow.cached(lazy)
    assert (lazy.file, lazy.is_open, lazy.files, vars(lazy.local)) == (None, False, {}, {})
    assert list(DataLoader(train, None, num_workers=2)) == list(range(200))
    assert len(ferrow.cached(lazy).cache) == 200


def test_a_random_flip_is_named_and_not_frozen(photos):
    flip, to_tensor = transforms.RandomHorizontalFlip(), transforms.PILToTensor()
    cause = r"RandomHorizontalFlip.forward \(.*\) draws from torch's generator"
    with pytest.warns(ferrow.CacheWarning, match=cause) as said:
        train = ferrow.cached(ImageFolder(photos, lambda image: to_tensor(flip(image))))
        torch.manual_seed(0)
        assert len({train[0][0].numpy().tobytes() for _ in range(20)}) == 2
    assert [warning.filename for warning in said] == [__file__]
    assert train.cache is None


def holding(generator, draw):
    return lambda index: draw(generator)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (lambda _: random.uniform(0, 1), "<lambda> .* Python's generator"),
        (lambda _: np.random.rand(), "NumPy's generator"),
        (holding(np.random.default_rng(1), lambda it: it.random()), "a Generator that"),
        (holding(np.random.RandomState(1), lambda it: it.rand()), "a RandomState that"),
        (holding(random.Random(1), lambda it: it.random()), "a Random that"),
        (holding(torch.Generator(), lambda it: torch.rand(1, generator=it)), "a Generator that"),
        (lambda _: np.random.default_rng().random(), "makes a generator without a seed"),
        (lambda _: random.Random().random(), "makes a generator without a seed"),
        (lambda _: os.urandom(8), "row 0 came out differently"),
    ],
)
def test_every_source_of_randomness_is_noticed(row, cause):
    with pytest.warns(ferrow.CacheWarning, match=cause):
        train = ferrow.cached(Calls(row))
    assert train[3] != train[3]


def test_a_generator_that_is_seeded_by_the_index_is_not_random():
    def row(index):
        return np.random.default_rng(index).random() + random.Random(index).random()

    train = ferrow.cached(Calls(row))
    assert train[3] == row(3) and 3 in train.cache


def test_a_single_random_row_is_left_out_and_draws_what_it_would_have():
    train = ferrow.cached(Calls(lambda index: random.random() if index == 13 else index))
    random.seed(5)
    with pytest.warns(ferrow.CacheWarning, match="Python's generator"):
        assert train.__getitems__([12, 13, 14]) == [12, random.Random(5).random(), 14]
    assert train[13] != train[13]
    assert [index in train.cache for index in (12, 13, 14)] == [True, False, True]


@pytest.mark.parametrize("beside_a_plainly_random_row", [False, True])
def test_a_draw_that_the_data_set_remembers_is_not_stored(beside_a_plainly_random_row):
    remembered = functools.cache(lambda _: random.random())

    def row(index):
        if index == 12 and beside_a_plainly_random_row:
            random.random()
        return remembered(index) if index == 13 else index

    train = ferrow.cached(Calls(row), "rows", version="1")
    with pytest.warns(ferrow.CacheWarning, match="Python's generator"):
        assert train.__getitems__([12, 13, 14]) == [12, remembered(13), 14]
    assert list(train)[13] == remembered(13)
    assert 13 not in train.cache and 15 in train.cache


def test_the_generators_are_compared_once_a_batch_and_not_once_a_row(monkeypatch):
    train, looks = ferrow.cached(Calls(abs)), []
    monkeypatch.setattr(State, "draw", lambda *_: looks.append(None))
    assert train.__getitems__(range(len(train))) == list(range(len(train)))
    # A batch that takes long is put, and so checked, in parts.
    assert 0 < len(looks) < len(train) // 4


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_after_a_random_row_passes_through_and_freezes_nothing(error):
    failures = [error] * (1 if error is KeyboardInterrupt else 100)

    def row(index):
        if index == 14 and failures:
            raise failures.pop()
        return random.random() if index == 13 else index

    train = ferrow.cached(Calls(row), "rows", version="1")
    with warnings.catch_warnings(), pytest.raises(error):
        warnings.simplefilter("ignore", ferrow.CacheWarning)
        train.__getitems__([12, 13, 14])
    assert 13 not in train.cache


def test_randomness_may_be_allowed_and_probes_move_no_generator():
    def draw(_=None):
        return random.random(), np.random.normal(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = draw()
    seed()
    train = ferrow.cached(Calls(draw), allow_random=True)
    assert draw() == expected
    assert list(train) == list(train) == list(ferrow.cached(Calls(draw), allow_random=True))
