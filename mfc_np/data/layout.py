"""What file and directory names mean: their split, and which image directory belongs to which label directory."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePath

ROLES = {
    **dict.fromkeys(("train", "training", "trainset", "traindata"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "validset", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "testdata", "holdout"), "test"),
    "trainval": "trainval",
}
"""The words that name a split, and the role of that split."""

LABEL_WORDS = frozenset(
    {"ann", "anno", "annos", "annot", "annotation", "annotations", "annots", "anns", "json", "jsons", "label"}
    | {"labels", "txt", "xml", "xmls"}
)
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpeg", "jpegimages", "jpg", "photos", "pictures", "png"})
GENERIC_WORDS = LABEL_WORDS | IMAGE_WORDS | {"coco", "data", "dataset", "dev", "instances", "obj", "set", "split"}
"""Words that don't change the meaning of a split's name, as in `obj_train_data`."""


def get_name_key(name: str) -> str:
    """Return a key that is equal for file names that differ only in letter case or Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words and numbers of a name: obj, train, data and 2 for `obj_TrainData2`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", get_name_key(spaced_name)))


@lru_cache(maxsize=4096)
def get_role(name: str | None) -> str | None:
    """Return "train", "val", "trainval" or "test" for a name such as `valid` or `train2017`, or else None."""
    roles = {ROLES[word] for word in split_words(name or "") if word in ROLES}
    if roles == {"train", "val"}:
        return "trainval"
    if get_name_key(name or "") == "dev":
        return "val"
    return roles.pop() if len(roles) == 1 else None


def infer_splits(paths: Sequence[tuple[str, ...]]) -> list[str | None]:
    """Return the split of each path, or None. A path is the components that lead to some labels.

    The outermost split name decides, so `test/train` holds test images of trains. Components that all the paths
    share cannot separate splits, so they count only if no other component does.
    """
    unique_paths = set(paths)
    levels = zip(*unique_paths, strict=False)
    shared_names = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in unique_paths:
        for depth in range(len(shared_names), len(path)):
            children[path[:depth]].add(path[depth])
    split_names = {parent: _select_split_names(names) for parent, names in children.items()}

    splits = {}
    for path in unique_paths:
        names = [name for depth, name in enumerate(path) if name in split_names.get(path[:depth], ())]
        splits[path] = min(names, key=lambda name: get_role(name) == "trainval", default=None)
    if any(splits.values()):
        return [splits[path] for path in paths]
    names = [name for name in shared_names if get_name_key(name) in ROLES or get_role(name) in ("train", "trainval")]
    return [names[-1] if names else None] * len(paths)


def _select_split_names(siblings: Collection[str]) -> set[str]:
    """Return those of the sibling names that are splits.

    A name with other words, such as `test_tube`, may be a class. It is a split only if a sibling has the same words
    with another role (`cats_train` and `cats_test`), or if all the siblings have roles and these differ.
    """
    roles = set(map(get_role, siblings))
    if len(roles) > 1 and None not in roles:
        return set(siblings)
    groups: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for name in filter(get_role, siblings):
        words = [word for word in split_words(name) if not word.isdigit()]
        groups[tuple(word for word in words if word not in ROLES and word not in GENERIC_WORDS)].add(name)
    return {
        name for words, names in groups.items() if not words or len(set(map(get_role, names))) > 1 for name in names
    }


@lru_cache(maxsize=4096)
def get_directory_key(directory: PurePath) -> tuple[str, ...]:
    """Return a key that is equal for a label directory and its image directory: `Annotations/day1`, `images/day1`.

    It is the path without `LABEL_WORDS` and `IMAGE_WORDS`.
    """
    key = []
    for name in directory.parts:
        words = [word for word in split_words(name) if word not in LABEL_WORDS and word not in IMAGE_WORDS]
        if words:
            key.append(" ".join(ROLES.get(word, word) for word in words))
    return tuple(key)
