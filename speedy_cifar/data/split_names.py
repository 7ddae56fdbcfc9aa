"""Which split a name means."""

import functools
import re
from collections.abc import Iterable

from speedy_cifar.messages import BadInput, say

SPLITS = {"train": "train(ing)?", "test": "test(ing)?", "val": "val(id|idation)?"}
_RARER = {"test": ["t10k"], "val": ["eval(uation)?", "dev"]}  # these count only as whole words


def words_of(name: str) -> list[str]:
    return re.findall("t10k|[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _means(word: str, kind: str) -> bool:
    """Any whole word of a name will do, as in seg_train, TestSet or eval."""
    forms = "|".join([SPLITS[kind], *_RARER.get(kind, [])])
    return bool(re.fullmatch(f"({forms})(set)?", word))


@functools.lru_cache(maxsize=4096)
def split_of(path: str) -> str | None:
    """Which split it is, by the last name in `path` that has the words of just one."""
    for words in map(words_of, reversed(path.split("/"))):
        kinds = {kind for kind in SPLITS for word in words if _means(word, kind)}
        if len(kinds) == 1:
            return kinds.pop()
    return None


def is_plain_split(name: str) -> bool:
    return bool(re.fullmatch("|".join(SPLITS.values()), name.lower()))


def choose_splits(name: object, found: Iterable[str], only_scored: bool = False) -> list[str]:
    """Of the splits found, the one to train on and the one, if any, to score on."""

    def rank(split: str) -> tuple[int, bool]:
        return split.count("/"), not is_plain_split(split.rpartition("/")[2])

    found = sorted(found, key=lambda split: (rank(split), split))
    training = [split for split in found if split_of(split) == "train"]
    if only_scored and not training:  # then its best split is the whole set
        training = sorted(filter(split_of, found), key=lambda s: split_of(s) != "test")[:1]
        found = training
    if not training:
        raise BadInput(f"{name} has no training split; call one 'train'")
    if len(rivals := [split for split in training if rank(split) == rank(training[0])]) > 1:
        raise BadInput(f"{name} has several training splits, {', '.join(rivals)}; keep only one")
    scoring = [split for split in found if split_of(split) in ("test", "val")]
    scoring = [split for split in scoring if split not in training]
    scoring.sort(key=lambda split: (rank(split) != rank(training[0]), split_of(split) != "test"))
    chosen = training[:1] + scoring[:1]
    if unused := [split for split in found if split not in chosen]:
        say(f"{name}: using {' and '.join(chosen)}, and not {', '.join(unused)}.")
    return chosen
