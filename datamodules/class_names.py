"""Map the class names of a data set to a model's class indices."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from timm.data import ImageNetInfo

from bench.common.errors import DataError


def find_class_indices(queries: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each of `queries`, or None. Letter case and separators are
    ignored where that leaves one match."""
    exact = {name: index for index, name in reversed(list(enumerate(names)))}
    keys = list(map(_normalize_name, names))
    counts = Counter(keys)
    normalized = {key: index for index, key in enumerate(keys) if counts[key] == 1}
    return [exact.get(query, normalized.get(_normalize_name(query))) for query in queries]


def map_directories_to_classes(
    directories: list[str],
    class_count: int,
    names: Sequence[str] = (),
    labels: Sequence[int] | None = None,
) -> list[int]:
    """Return a model's class index for each class directory.

    Args:
        directories: The directory names, or the class names of a table or an archive, by label.
        class_count: The model's class count.
        names: The model's class names, if it has any.
        labels: The indices in `directories` to map; by default all.
    """
    labels = range(len(directories)) if labels is None else labels
    queries = [directories[label] for label in labels]
    matches = find_class_indices(queries, names)
    if None not in matches:
        return [index for index in matches if index is not None]
    has_names = bool(names) and list(names) != list(map(str, range(len(names))))
    has_overlap = has_names and any(index is not None for index in matches)
    if all(name.isdecimal() for name in directories) and not has_overlap:
        return [int(name) for name in queries]
    if class_count in (1000, 1001):
        imagenet = _build_imagenet_index()
        unmatched = [name for name in queries if len(imagenet[_normalize_name(name)]) != 1]
        if not unmatched:
            return [min(imagenet[_normalize_name(name)]) for name in queries]
        reason = f"{unmatched[0]!r} does not match exactly one ImageNet class"
    else:
        reason = "their names are not class indices"
    if has_names:
        raise DataError(
            f"The data's class {queries[matches.index(None)]!r} is none of the model's classes "
            f"({', '.join(names[:10])}{', ...' if len(names) > 10 else ''}). Rename or remove it, "
            "or set the model's class_names."
        )
    if len(directories) == class_count:
        return list(labels)  # The class order of torchvision's ImageFolder.
    raise DataError(
        f"Cannot match {len(directories)} class directories or names to a model of {class_count} "
        f"classes: {reason}. Name them by class index or ImageNet synset, set the model's "
        "class_names, or add an empty directory for each absent class."
    )


def _build_imagenet_index() -> defaultdict[str, set[int]]:
    info = ImageNetInfo("imagenet-1k")
    index = defaultdict(set)
    for label, synset in enumerate(info.label_names()):
        description = info.index_to_description(label)
        for name in (synset, description, *description.split(",")):
            index[_normalize_name(name)].add(label)
    return index


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
