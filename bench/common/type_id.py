"""The name of a component in stored keys and random seeds."""


def get_type_id(component: object) -> str:
    """Return the `type_id` that the class of `component` declares, or else the class name.

    Built-in classes declare one, so that renaming them changes no key and no draw. It is not
    inherited: a user's subclass must not share its base class's stored results.
    """
    cls = type(component)
    return vars(cls).get("type_id", cls.__name__)
