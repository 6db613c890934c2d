"""What the pipelines of other libraries return, in rows."""

import nibabel
import numpy as np
import pydantic
import pytest
import tokenizers
import torch
import transformers
from monai import transforms
from monai.data import MetaTensor, list_data_collate
from test_row_objects import round_trip
from torch_geometric.data import Batch, Data, HeteroData

import ferrow
from ferrow._native import row_digest


@pytest.fixture
def tokenizer():
    words = {word: id for id, word in enumerate(["[PAD]", "[UNK]", "a", "red", "fox"])}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")


def test_a_batch_encoding_keeps_its_words_and_is_collated(tokenizer):
    pair, short = round_trip(tokenizer("a red", "fox")), round_trip(tokenizer("fox"))
    assert (pair.tokens(), pair.word_ids()) == (["a", "red", "fox"], [0, 1, 0])
    assert (pair.sequence_ids(), pair.char_to_token(3), pair.n_sequences) == ([0, 0, 1], 1, 2)
    batch = transformers.DataCollatorWithPadding(tokenizer)([pair, short])
    assert batch["input_ids"].tolist() == [[2, 3, 4], [4, 0, 0]]
    assert round_trip(batch).input_ids.tolist() == [[2, 3, 4], [4, 0, 0]]


def test_a_pair_of_texts_is_always_stored_alike(tokenizer):
    assert len({row_digest(tokenizer("a red", "fox")) for _ in range(30)}) == 1


def test_a_batch_feature_keeps_its_tensors():
    row = transformers.BatchFeature({"pixel_values": np.ones((1, 2))}, tensor_type="pt")
    assert torch.equal(round_trip(row).pixel_values, row.pixel_values)


def test_a_scan_keeps_its_metadata_and_can_be_inverted(tmp_path):
    voxels = np.arange(64, dtype=np.float32).reshape(4, 4, 4)
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([2.0, 2, 2, 1])), tmp_path / "scan.nii.gz")
    load = transforms.LoadImaged("image", ensure_channel_first=True)
    spacing = transforms.Spacingd("image", (1, 1, 1))
    row = spacing(load({"image": tmp_path / "scan.nii.gz"}))
    found = round_trip(row)
    image = found["image"]
    assert type(image) is MetaTensor and torch.equal(image, row["image"])
    assert repr(vars(image)) == repr(vars(row["image"]))
    assert list_data_collate([found, found])["image"].affine.shape == (2, 4, 4)
    assert spacing.inverse(found)["image"].shape == (1, 4, 4, 4)


def test_a_subclass_of_tensor_comes_back_detached():
    found = round_trip(torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)))
    assert (found.tolist(), found.dtype, found.requires_grad) == ([1, 1], torch.bfloat16, False)


def test_a_tensor_that_only_wraps_others_is_refused():
    with pytest.raises(ferrow.UnsupportedRow, match="__torch_dispatch__"):
        row_digest(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged))


def test_graphs_are_batched_after_a_round_trip():
    edges = torch.tensor([[0, 1], [1, 0]])
    graph, mixed = Data(x=torch.ones(2, 3), edge_index=edges, name="a"), HeteroData(y=1)
    mixed["user"].x = torch.ones(2, 1)
    mixed["user", "knows", "user"].edge_index = edges
    for row in [graph, mixed]:
        found = [round_trip(row), round_trip(row)]
        assert all(store._parent() is found[0] for store in found[0].stores)
        batch = Batch.from_data_list(found)
        assert batch.edge_stores[0].edge_index.tolist() == [[0, 1, 2, 3], [1, 0, 3, 2]]
        assert round_trip(batch).num_graphs == 2


def test_a_pydantic_model_keeps_what_was_set_and_what_is_private():
    class Label(pydantic.BaseModel, extra="allow", frozen=True):
        name: str
        score: float = 1
        _source: str = "file"

    row = Label(name="cat", more={1, 2})
    found = round_trip(row)
    assert (found, found.model_fields_set, found._source) == (row, {"name", "more"}, "file")
