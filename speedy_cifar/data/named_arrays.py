"""Telling images from labels, and splits from each other, among named arrays."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from speedy_cifar.data.arrays import image_shape, is_unlabelled, make_data, square_shape
from speedy_cifar.data.sets import MAX_IMAGES, USUAL, Data, Request, check_room
from speedy_cifar.data.split_names import SPLITS, choose_splits, split_of, words_of
from speedy_cifar.messages import BadInput, Refusal, counted, say

_ROLES = {
    "x": "x|data|images?|imgs?|inputs?|features",
    "y": "y|labels?|targets?",
    "classes": "classes|classnames|labelnames|listclasses",
}


def place_of(name: str, shape: Sequence[int]) -> tuple[str | None, str | None, bool]:
    """An array's split and role, and whether its name says just that, as x_train does."""
    own = name.rpartition("/")[2]
    key, split = re.sub("[^a-z]", "", own.lower()), split_of(name)
    for kind, form in SPLITS.items():  # words may run together: xtest
        key, found = re.subn(f"{form}(set)?", "", key, count=1)
        if found:
            split = kind
            break
    for role, form in _ROLES.items():
        if re.fullmatch(form, key):
            return split, role, True
    # Flat square rows are images, unless a name or a place among np.savez's arrays means one-hot.
    one_hot = any(re.fullmatch(_ROLES["y"], w) for w in words_of(own)) or re.search("_[13]$", own)
    flat = len(shape) == 2 and square_shape(shape[1]) and not one_hot
    by_shape = "x" if len(shape) > 2 or flat else "y"
    if key == "arr":  # np.savez without names
        return split, by_shape, True
    named = any(re.fullmatch(_ROLES[by_shape], word) for word in words_of(own))
    return split, by_shape if named or not key else None, False


def _with_labels(places: dict[str, Any], wanted: str) -> dict[str, Any]:
    """Only the arrays called `wanted`, in whichever split, are labels."""

    def bare(key: str) -> str:
        return re.sub(f"{'|'.join(SPLITS.values())}|[\\W_]", "", key.rpartition("/")[2].lower())

    chosen = {key: (places[key][0], "y", True) for key in places if bare(key) == bare(wanted)}
    if not chosen:
        raise BadInput(f"no array is called {wanted!r}; give --labels one of {', '.join(places)}")
    others = {key for key, (_, role, _) in places.items() if role == "y"} - chosen.keys()
    if others:  # the names of the classes are likely to be theirs
        others |= {key for key, (_, role, _) in places.items() if role == "classes"}
    return places | {key: (None, None, False) for key in others} | chosen


def sort_arrays(
    arrays: dict[str, Any], name: str, request: Request = USUAL
) -> tuple[dict[str, dict[str, str]], str | None]:
    """For each split, which array is "x" and which "y"; and which one has the class names."""
    places = {key: place_of(key, array.shape) for key, array in arrays.items()}
    places = _with_labels(places, request.labels) if request.labels else places
    plainly_named = {(split or "train", role) for split, role, plain in places.values() if plain}
    with_images = {split or "train" for split, role, _ in places.values() if role == "x"}
    files = {key: key.rpartition("/")[0] for key in arrays}
    training = {files[key] for key, (split, _, _) in places.items() if split == "train"}
    splits: dict[str, dict[str, str]] = defaultdict(dict)
    class_names = None
    for key, (named_split, role, plain) in places.items():
        split = named_split or "train"
        if re.search(r"arr_\d+$", key) and not named_split and role in splits["train"]:
            split = "test"  # the training set came first
        elsewhere = training and not named_split and files[key] not in training  # SVHN's extra
        spare = not plain and ((split, role) in plainly_named or split not in with_images)
        if role == "classes" and math.prod(arrays[key].shape) < MAX_IMAGES:
            class_names = key
        elif role not in ("x", "y") or elsewhere or spare:
            say(f"{name}: the array {key!r} is not used.")
        elif splits[split].setdefault(role, key) != key:
            way_out = "choose with --labels, or remove one" if role == "y" else "remove one"
            raise BadInput(
                f"in {name}, {key!r} and {splits[split][role]!r} mean the same; {way_out}"
            )
    if request.only_scored and len(splits["train"]) != 2:  # then its best split is the whole set
        whole = [splits[kind] for kind in ("test", "val") if len(splits[kind]) == 2]
        splits = {"train": whole[0] if whole else {}}
    if len(splits["train"]) != 2 or any(set(split) == {"y"} for split in splits.values()):
        raise Refusal("it lacks images or labels; call its arrays x_train, y_train, x_test, y_test")
    return splits, class_names


def from_arrays(
    arrays: dict[str, Any], name: str, request: Request, classes: Sequence[str] = ()
) -> Data:
    """Arrays are known by their names (x_train, test/labels...), or else by their shapes."""
    splits, names = sort_arrays(arrays, name, request)
    classes = arrays[names].load().astype(str).tolist() if names else classes
    used = [arrays[key] for split in splits.values() for key in split.values()]
    raw_bytes = sum(math.prod(array.shape) * array.itemsize for array in used)
    count = sum(arrays[split["x"]].shape[0] for split in splits.values() if len(split) == 2)
    check_room(
        name, count, image_shape(arrays[splits["train"]["x"]].shape, request.size), raw_bytes
    )
    labels = {kind: arrays[split["y"]].load() for kind, split in splits.items() if "y" in split}
    labelled = [kind for kind in labels if not is_unlabelled(labels[kind], labels["train"])]
    if left := sorted(splits.keys() - labelled):
        say(f"{name}: {' and '.join(left)} has no labels, and is not used.")
    pairs = []
    for kind in counted(choose_splits(name, labelled), "Reading"):
        pairs += [arrays[splits[kind]["x"]].load(), labels[kind]]
    data = make_data(*pairs, classes=classes, name=name, request=request)
    return data.noting(labels_from=f"the array {splits['train']['y']!r}")
