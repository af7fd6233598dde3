"""Map a dataset's labels to each model's class indices."""

from collections.abc import Callable

from bench.common.errors import ConfigError, DataError
from bench.models.classifier import Classifier
from bench.models.composite import EnsembleClassifier
from bench.models.spec import SORTED_CLASS_ORDER
from datamodules.class_names import find_class_indices, map_directories_to_classes
from datamodules.discovery import Listing

LabelMap = Callable[[int], int | None]  # None for a label that is not a class of the model.


def list_sorted_class_names(listing: Listing, class_count: int) -> list[str] | None:
    """Return the class names by index as `ImageFolder` numbers them, if `listing` implies them."""
    if len(listing.class_directories) == class_count:
        return sorted(listing.class_directories)
    if all(name.isdecimal() for name in listing.class_directories):
        return sorted(map(str, range(class_count)))
    return None


def apply_class_order(listing: Listing, model: Classifier, class_count: int) -> None:
    """Set the class names of a model with `class_order: sorted`."""
    members = model.members if isinstance(model, EnsembleClassifier) else []
    if not any(member.spec.class_order == SORTED_CLASS_ORDER for member in [model, *members]):
        return
    if (names := list_sorted_class_names(listing, class_count)) is None:
        raise ConfigError(
            f"{model.name} has class_order: sorted and {class_count} classes, but the data has "
            f"{len(listing.class_directories)} class directories. Set class_names instead."
        )
    model.class_names = names


def build_label_map(
    listing: Listing, model: Classifier, class_counts: dict[Classifier, int], label_offset: int
) -> LabelMap:
    """Return the map from a label of `listing` to a class index of `model`.

    Args:
        class_counts: Of every model in the run. The first one with class names is the reference:
            a table's labels index its classes, and a model without names may share them.
        label_offset: The run's setting. The model's offset is added to it.
    """
    reference = next((other for other in class_counts if other.class_names), model)
    offset = label_offset + model.spec.label_offset
    labels = sorted({item.label or 0 for item in listing.items})
    if listing.class_directories:
        targets = {item.target for item in listing.items if item.target is not None}
        labels = sorted({*labels, *targets})
        indices = _match_directories(listing, labels, model, reference, class_counts)
        return lambda label: indices[label] + offset

    names = model.class_names
    index_by_number = {int(name): index for index, name in enumerate(names) if name.isdecimal()}
    if not offset and len(index_by_number) == len(names) and index_by_number.keys() >= set(labels):
        return index_by_number.get  # The model was trained on directories named by number.
    if names and names != reference.class_names:
        matches = find_class_indices(reference.class_names, names)
        if any(index is not None for index in matches):  # Otherwise only the spelling differs.
            return dict(enumerate(matches, -label_offset - reference.spec.label_offset)).get
    return lambda label: label + offset


def map_labels(listing: Listing, label_map: LabelMap, model: Classifier) -> list[int]:
    """Return the class index of `model` for each item of the labeled `listing`."""
    indices = []
    for item in listing.items:
        if (index := label_map(item.label or 0)) is None:
            raise DataError(
                f"label={item.label} of {item.name} is not a class of {model.name}. A table's "
                "labels index the classes of the first model that has class names."
            )
        indices.append(index)
    return indices


def _match_directories(
    listing: Listing,
    labels: list[int],
    model: Classifier,
    reference: Classifier,
    class_counts: dict[Classifier, int],
) -> dict[int, int]:
    # A positive offset accounts for leading classes, such as "background", that have no directory.
    class_count = class_counts[model] - max(model.spec.label_offset, 0)
    try:
        indices = map_directories_to_classes(
            listing.class_directories, class_count, model.class_names, labels
        )
    except DataError as error:
        if model.class_names or model is reference or class_count != class_counts[reference]:
            raise DataError(f"{model.name}: {error}") from error
        indices = map_directories_to_classes(
            listing.class_directories, class_count, reference.class_names, labels
        )
    return dict(zip(labels, indices, strict=True))
