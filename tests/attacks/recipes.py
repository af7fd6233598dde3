"""Named attacks at a cost that suits the tests that run all of them."""

import attacks

SMALL_SETTINGS = {"ops": {"operators": {"neighbours": 2, "copies": 3}}}
MAX_DEFAULT_STEPS = 20


def build_small(name, *parts, **settings):
    """Return the recipe `name` with `parts`, and with fewer samples and steps if it has many."""
    defaults = SMALL_SETTINGS.get(name, {})
    if attacks.RECIPES[name].steps > MAX_DEFAULT_STEPS:
        defaults = defaults | {"steps": 10}
    return attacks.build([name, *parts], **defaults | settings)


def select_targets(name, labels, class_count=5):
    """Return the `targets` for the recipe `name`: the next classes, or None if it is untargeted."""
    return (labels + 1) % class_count if attacks.build(name).targeted else None
