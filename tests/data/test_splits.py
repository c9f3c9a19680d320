import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data import formats
from tests.data.formats import make_contents, read_contents
from tests.helpers import build_dataset, write_file
from xraydet.data import Listing
from xraydet.data.datasets.opixray import read_opixray
from xraydet.data.split import PackedStrings
from xraydet.data.split_assignment import TRAIN_INDEX, UNASSIGNED, VAL_INDEX, assign_splits, hash_bag_id
from xraydet.errors import UserError


def assign_bags_to_splits(bag_ids, listing=None, assigned_split=UNASSIGNED):
    """Map each id of a threat bag to its split index."""
    split_indices = assign_splits(
        assigned_splits=np.full(len(bag_ids), assigned_split),
        group_hashes=np.array([hash_bag_id(bag_id, seed=0) for bag_id in bag_ids], np.uint64),
        has_threat=np.ones(len(bag_ids), bool),
        listing=listing or Listing(Path(), []),
    )
    return dict(zip(bag_ids, split_indices.tolist(), strict=True))


def read_yolo_splits(root, **options):
    """Map the stem of each image in a YOLO dataset to its split name."""
    contents = read_contents(build_dataset("yolo", root, **options))
    return {stem: split for stem, (split, _) in contents.items()}


def test_opixray_split_sizes_match_paper():
    formats.write_opixray(Path("data"), make_contents(2))
    bag_ids = [f"{index:06}" for index in range(7109)]
    split_indices = assign_bags_to_splits(bag_ids, read_opixray(Path("data")), assigned_split=TRAIN_INDEX)
    assert np.bincount(list(split_indices.values())).tolist() == [6399, 710]


def test_sixray_split_sizes_match_paper():
    split_indices = assign_bags_to_splits([f"P{index:05}" for index in range(8929)])
    assert np.bincount(list(split_indices.values())).tolist() == [6250, 1786, 893]


def test_split_assignment_is_stable_across_releases():
    assert list(assign_bags_to_splits(list("abcdefghij")).values()) == [1, 0, 0, 2, 0, 0, 1, 0, 0, 0]


@given(st.lists(st.text(), min_size=2, unique=True), st.randoms())
def test_split_assignment_ignores_input_order_and_fills_train_and_val(bag_ids, rng):
    split_indices = assign_bags_to_splits(bag_ids)
    assert assign_bags_to_splits(rng.sample(bag_ids, len(bag_ids))) == split_indices
    assert {TRAIN_INDEX, VAL_INDEX} <= set(split_indices.values())


def test_splits_depend_on_split_seed_and_not_on_file_creation_order():
    shuffled_contents = dict(random.Random(0).sample(list(make_contents().items()), 20))
    formats.write_yolo_labelimg(Path("sorted"), make_contents())
    formats.write_yolo_labelimg(Path("shuffled"), shuffled_contents)
    expected = read_contents(build_dataset("yolo", "sorted"))
    assert read_contents(build_dataset("yolo", "shuffled")) == expected
    assert read_contents(build_dataset("yolo", "sorted", split_seed=1)) != expected


def test_roboflow_augmented_copies_share_a_split():
    contents = {f"{stem}_jpg.rf.{copy_id}": entry for stem, entry in make_contents().items() for copy_id in "xyz"}
    formats.write_yolo_labelimg(Path("data"), contents)
    splits = read_yolo_splits("data")
    assert all(split == splits[stem[:-1] + "x"] for stem, split in splits.items())


def test_split_lists_round_trip():
    formats.write_yolo_roboflow(Path("data"), make_contents())
    dataset = build_dataset("yolo", "data", split_seed=7)
    dataset.write_split_lists(Path("lists"))
    assert read_contents(build_dataset("yolo", "data", lists="lists")) == read_contents(dataset)


def test_split_lists_accept_stems_file_names_and_paths():
    formats.write_yolo_roboflow(Path("data"), make_contents(5))
    write_file("lists/train.txt", "000001\n000002.jpg\n.\\test\\images\\000004.jpg\n")
    write_file("lists/valid.txt", "000003\n")
    expected = {"000001": "train", "000002": "train", "000004": "train", "000003": "val"}
    assert read_yolo_splits("data", lists="lists") == expected


def test_split_list_with_unknown_image_reports_its_line():
    formats.write_yolo_roboflow(Path("data"), make_contents(5))
    write_file("lists/test.txt", "000004\n123\n")
    with pytest.raises(UserError, match=r"test\.txt, line 2: The dataset has no labeled image '123'"):
        build_dataset("yolo", "data", lists="lists")


def test_split_list_rejects_ambiguous_stem():
    formats.write_yolo_roboflow(Path("data"), make_contents(5))
    formats.write_random_image("data/test/images/000001.jpg")
    write_file("lists/train.txt", "000001\n")
    with pytest.raises(UserError, match="line 1: '000001' matches several images"):
        build_dataset("yolo", "data", lists="lists")


def test_split_list_bag_id_selects_all_views():
    stems = ["a_OL", "a_SD", "b_OL", "b_SD"]
    formats.write_yolo_labelimg(Path("data"), dict.fromkeys(stems, ("train", [("Scissor", 1, 2, 30, 40)])))
    write_file("lists/train.txt", "a\n")
    assert read_yolo_splits("data", lists="lists", views=["OL", "SD"]) == {"a_OL": "train", "a_SD": "train"}


@given(st.lists(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]))))
def test_packed_strings_round_trip(strings):
    assert list(PackedStrings(strings)) == strings
