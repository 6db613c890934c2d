"""The pipelines of torchvision, MONAI and Hugging Face give what they give without the cache."""

import pickle

import datasets
import monai
import nibabel
import numpy as np
import pytest
import torch
from ramps import Calls
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ferrow

pytestmark = pytest.mark.filterwarnings("error::ferrow.CacheWarning")


def assert_same_epochs(train, dataset, loader=DataLoader, **loading):
    def epochs(rows):
        torch.manual_seed(1)
        return [batch for _ in range(2) for batch in loader(rows, batch_size=4, **loading)]

    torch.testing.assert_close(epochs(train), epochs(dataset), rtol=0, atol=0)


def steps(module, crop=6):
    return module.Compose(
        [module.Resize(8), module.RandomCrop(crop), module.PILToTensor(), module.RandomErasing()]
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("module", [transforms, v2])
def test_a_compose_is_cached_up_to_its_first_random_step(module, workers, photos, caplog):
    images = ImageFolder(photos, steps(module))
    train = ferrow.cached(images)
    assert "is cached up to RandomCrop (step 2 of dataset.transform)" in caplog.text
    assert_same_epochs(train, images, num_workers=workers)
    assert_same_epochs(pickle.loads(pickle.dumps(train)), images)
    assert train.cache.stats()["misses"] == 12 and len(images.transform.transforms) == 4
    assert len(ferrow.cached(ImageFolder(photos, steps(module, crop=4))).cache) == 12


@pytest.mark.parametrize("pin", [{}, {"name": "train", "version": 1}])
def test_a_split_follows_a_new_transform(pin, photos):
    images = ImageFolder(photos, steps(v2))
    train = ferrow.cached(images, **pin)
    assert train[0][0].shape == (3, 6, 6)
    images.transform.transforms[1] = v2.RandomCrop(5)
    assert train[0][0].shape == (3, 5, 5)
    images.transform = v2.PILToTensor()
    assert train[0][0].shape == (3, 20, 30)


def test_each_compose_of_nested_data_sets_is_split(photos):
    images = Subset(
        ConcatDataset([ImageFolder(photos, steps(it)) for it in (transforms, v2)]), range(24)
    )
    train = ferrow.cached(images)
    assert_same_epochs(train, images)
    assert len(train.cache) == 24


class Views(ImageFolder):
    def __getitem__(self, index):
        image = self.loader(self.samples[index][0])
        return {"views": [self.transform(image), self.transform(image)], "index": index}


class Measures(ImageFolder):
    def __getitem__(self, index):
        image, _ = super().__getitem__(index)
        return image, image.sum()


def test_a_data_set_is_split_unless_it_looks_at_what_its_transform_gives(photos):
    views = Views(photos, steps(v2))
    train = ferrow.cached(views)
    assert_same_epochs(train, views)
    assert len(train.cache) == 12
    measures = Measures(photos, steps(v2))
    with pytest.warns(ferrow.CacheWarning, match="its rows are random"):
        assert_same_epochs(ferrow.cached(measures), measures)


def scene(index):
    image = tv_tensors.Image(torch.arange(48, dtype=torch.uint8).view(3, 4, 4) + index)
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 2]], format="XYXY", canvas_size=(4, 4))
    return image, {"boxes": boxes, "masks": tv_tensors.Mask(torch.eye(4)[None]), "id": index}


class Scenes(Calls):
    def __getitem__(self, index):
        image, target = self.function(*scene(index))
        return image, target


def test_boxes_and_masks_move_with_their_image():
    augment = v2.Compose([v2.Resize(8), v2.RandomHorizontalFlip()])
    for train in (ferrow.cached(Calls(scene), transform=augment), ferrow.cached(Scenes(augment))):
        assert_same_epochs(train, Scenes(augment))
        assert len(train.cache) == 40


def test_a_monai_pipeline_is_split_is_warm_again_and_can_be_inverted(tmp_path, caplog):
    def scans():
        t = monai.transforms
        compose = t.Compose(
            [
                t.LoadImaged("image", ensure_channel_first=True),
                t.Spacingd("image", 2.0),
                t.RandFlipd("image", prob=0.5),
                t.RandGaussianNoised("image", prob=0.5),
            ]
        )
        files = [{"image": str(path)} for path in sorted(tmp_path.glob("*.nii"))]
        return monai.data.Dataset(files, compose.set_random_state(0))

    for index in range(8):
        voxels = np.random.default_rng(index).random((7, 7, 7), np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / f"{index}.nii")
    train = ferrow.cached(scans())
    assert "is cached up to RandFlipd" in caplog.text
    assert_same_epochs(train, scans(), monai.data.DataLoader, num_workers=2)
    later = ferrow.cached(scans())
    assert len(later.cache) == 8
    assert later.dataset.transform.inverse(later[3])["image"].shape == (1, 7, 7, 7)


def doubled(row):
    return {"x": row["x"] * 2}


@pytest.mark.parametrize("pin", [{}, {"name": "table", "version": 1}])
def test_hugging_faces_selections_keep_the_transform_and_the_cache(pin):
    table = datasets.Dataset.from_dict({"x": range(50)}).shuffle(seed=0).select(range(40))
    train = ferrow.cached(table, row_transform=doubled, **pin)
    for derive in (
        lambda it: it.select(range(5, 15)),
        lambda it: it.shuffle(seed=1).select([3, 1, 3]),
        lambda it: it.train_test_split(0.25, seed=2)["test"],
        lambda it: it.sort("x").take(4),
    ):
        assert list(derive(train)) == list(map(doubled, derive(table)))
        assert derive(train).cache is train.cache
    assert train.cache.stats()["misses"] == len(train.cache)

    tensors, few = train.with_format("torch"), train.select([1, 2])
    assert torch.equal(tensors[1]["x"], torch.tensor(table[1]["x"] * 2)) and len(tensors.cache) == 1
    few.set_format("numpy")
    assert type(few[0]["x"]) is np.int64 and type(train[1]["x"]) is int
