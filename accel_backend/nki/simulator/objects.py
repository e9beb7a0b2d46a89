"""`nl.NKIObject`, whose subclasses get their initialiser from NKI's compiler."""

import dataclasses
import inspect
from typing import Any


class NKIObject:
    """The base of classes whose instances are compile-time values.

    With `@dataclass` or without, a field that is not given takes its default, or else None.
    """

    def __init_subclass__(cls) -> None:
        if cls.__init__ is NKIObject.__init__:  # `@dataclass` keeps one that the class itself has
            cls.__init__ = NKIObject.__init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **given: Any) -> None:
        defaults = _defaults(type(self))
        if len(args) > len(defaults):
            raise TypeError(f"{type(self).__name__} has {len(defaults)} fields, not {len(args)}")
        vars(self).update(defaults | dict(zip(defaults, args)) | given)
        self.__post_init__()

    def __post_init__(self) -> None:
        pass


def _defaults(cls: type) -> dict[str, Any]:
    names = (name for base in reversed(cls.__mro__) for name in inspect.get_annotations(base))
    defaults = {name: getattr(cls, name, None) for name in names}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults
