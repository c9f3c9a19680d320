"""Near-duplicates, group keys and folds in the splits that xraydet draws."""

import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tests.data import formats
from tests.data.formats import make_contents
from tests.helpers import build_dataset, load_train_config
from xraydet.data import Listing, split_groups
from xraydet.data.split_assignment import UNASSIGNED, assign_folds, assign_splits
from xraydet.errors import UserError

ROOT = Path("data")
KNIFE = ("Folding_Knife", 10, 8, 30, 24)


def read_splits(root=ROOT, reader="yolo", **options):
    """Map the relative path of each image to its split name."""
    dataset = build_dataset(reader, root, **options)
    return {file: name for name in dataset.split_names for file in dataset.get_split(name).files}


def forbid_decoding():
    return patch.object(split_groups, "group_near_duplicates", side_effect=AssertionError)


def count_straddling_groups(splits, get_key):
    pairs = {(get_key(file), name) for file, name in splits.items()}
    return len(pairs) - len(dict(pairs))


def draw_groups(sizes, seed):
    """Return the hash and the group size for each bag of groups that have `sizes`."""
    hashes = np.random.default_rng(seed).integers(2**63, size=len(sizes)).astype(np.uint64)
    return hashes.repeat(sizes), np.repeat(sizes, sizes)


@pytest.fixture(scope="module")
def recaptures_root(tmp_path_factory):
    """Ten bags, each as `<bag>_0.jpg` and as a copy `<bag>_1.jpg`."""
    root = tmp_path_factory.mktemp("recaptures")
    formats.write_yolo_labelimg(root, {f"{bag}_{copy}": ("train", [KNIFE]) for bag in range(10) for copy in range(2)})
    for bag in range(10):
        shutil.copy(root / f"{bag}_0.jpg", root / f"{bag}_1.jpg")
    return root


def test_near_duplicates_share_a_split_unless_disabled(recaptures_root):
    splits = read_splits(recaptures_root)
    assert count_straddling_groups(splits, lambda file: file[0]) == 0
    assert Counter(splits.values()) == {"train": 14, "val": 4, "test": 2}
    with forbid_decoding():
        assert count_straddling_groups(read_splits(recaptures_root, group_duplicates=False), lambda file: file[0]) > 0


def test_assignment_is_unchanged_if_no_images_group():
    formats.write_yolo_labelimg(ROOT, make_contents())
    assert read_splits() == read_splits(group_by=".+") == read_splits(group_duplicates=False)


def test_given_splits_and_lists_decode_no_image(caplog):
    formats.write_yolo_roboflow(ROOT, make_contents(10))
    build_dataset("yolo", ROOT).write_split_lists(Path("lists"))
    formats.write_voc_roboflow(Path("voc"), {"a": ("train", [KNIFE]), "b": ("train", [KNIFE]), "c": ("val", [KNIFE])})
    with forbid_decoding():
        assert len(read_splits(lists="lists")) == 10
        assert len(read_splits("voc", "voc", group_by="x")) == 3
        assert "data.group_by has no effect" in caplog.text
        assert len(build_dataset("yolo", ROOT).get_split("test")) == 2
        assert len(build_dataset("yolo", ROOT).list_files()) == 10


def test_benign_images_beyond_the_limit_are_not_compared():
    formats.write_yolo_labelimg(ROOT, make_contents(8))
    with (
        patch.object(split_groups, "MAX_COMPARED_BENIGN_IMAGES", 1),
        patch.object(split_groups, "group_near_duplicates", return_value=np.arange(6)) as group_near_duplicates,
    ):
        read_splits()
    assert len(group_near_duplicates.call_args.args[0]) == 6


def test_single_group_of_near_duplicates_is_split_with_a_warning(caplog):
    formats.write_yolo_labelimg(ROOT, dict.fromkeys("abc", ("train", [KNIFE])))
    for stem in "bc":
        shutil.copy(ROOT / "a.jpg", ROOT / f"{stem}.jpg")
    assert set(read_splits().values()) == {"train", "val"}
    assert "only 1 group(s) of near-duplicates" in caplog.text


def test_group_by_keeps_days_together_although_their_stems_collide():
    for day in range(10):
        formats.write_voc_roboflow(ROOT, dict.fromkeys("12", (f"day{day}", [KNIFE])))
    options = {"reader": "voc", "group_by": r"day(\d+)", "group_duplicates": False}
    splits = read_splits(**options)
    assert count_straddling_groups(splits, lambda file: file[:4]) == 0
    assert Counter(splits.values()) == {"train": 14, "val": 4, "test": 2}
    assert read_splits(**options, split_seed=1) != splits


@pytest.mark.parametrize(
    ("pattern", "message"), [("^[0-8]_", r"does not match '9_0\.jpg'"), ("jpg", r"gives 1 group\(s\), such as 'jpg'")]
)
def test_group_by_rejects_unmatched_path_and_single_group(recaptures_root, pattern, message):
    with pytest.raises(UserError, match=message):
        read_splits(recaptures_root, group_by=pattern)


@pytest.mark.parametrize(
    ("sizes", "tolerance"), [([400, 150, 60, *[1] * 390], 0), ([100] * 10, 0), (list(range(10, 46)), 10), ([9, 9], 999)]
)
def test_split_sizes_stay_close_to_their_fractions_with_large_groups(sizes, tolerance):
    for seed in range(10):
        hashes, group_sizes = draw_groups(sizes, seed)
        is_threat = np.ones(len(hashes), bool)
        splits = assign_splits(np.full(len(hashes), UNASSIGNED), hashes, is_threat, Listing(Path(), []), group_sizes)
        assert len(set(zip(hashes, splits, strict=True))) == len(sizes)
        counts = np.bincount(splits, minlength=3)
        assert counts[:2].all()
        assert np.abs(counts - np.multiply(len(hashes), (0.7, 0.2, 0.1))).max() <= tolerance + 1e-6


def test_folds_are_balanced_in_each_stratum():
    hashes, group_sizes = draw_groups([8, 7, 3, *[1] * 82], seed=0)
    has_threat = np.arange(100) < 50
    folds = assign_folds(hashes, group_sizes, has_threat, 5)
    assert np.bincount(folds[has_threat]).tolist() == np.bincount(folds[~has_threat]).tolist() == [10] * 5


@pytest.mark.parametrize("source", ["drawn", "reader", "lists"])
def test_folds_put_each_scan_in_val_once_and_keep_the_test_split(source, recaptures_root):
    root = recaptures_root
    options = {}
    if source == "reader":
        root = ROOT
        formats.write_yolo_roboflow(root, make_contents(10))
    elif source == "lists":
        build_dataset("yolo", root).write_split_lists(Path("lists"))
        options["lists"] = "lists"
    splits = read_splits(root, **options)
    folds = [read_splits(root, **options, folds=3, fold=fold) for fold in range(3)]
    for file, name in splits.items():
        assert sorted(fold[file] for fold in folds) == (["test"] * 3 if name == "test" else ["train", "train", "val"])
    if root == recaptures_root:
        assert not any(count_straddling_groups(fold, lambda file: file[0]) for fold in folds)


def test_stored_lists_of_a_fold_are_not_partitioned_again(recaptures_root):
    options = {"folds": 3, "fold": 1, "limit": 4}
    build_dataset("yolo", recaptures_root, **options).write_split_lists(Path("lists"))
    expected = read_splits(recaptures_root, **options)
    with forbid_decoding():
        assert read_splits(recaptures_root, lists="lists", **options) == expected


def test_more_folds_than_groups_are_refused(recaptures_root):
    with pytest.raises(UserError, match=r"data\.folds=30 exceeds"):
        read_splits(recaptures_root, folds=30)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["data.folds=5", "data.fold=5"], "counts from 0"), (["data.group_by='day('"], "not a regular expression")],
)
def test_invalid_splitting_option_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_train_config("data=yolo", *overrides)


def test_paper_experiment_keeps_its_kind_of_split_on_other_data():
    assert not load_train_config("experiment=yolo11_ors_sixray", "data=yolo").data.group_duplicates
    assert load_train_config("experiment=yolo11_ors_plus", "data=yolo").data.group_duplicates
