"""Gives each class in the manual's reference the signature that users call. mkdocs.yml loads it."""

from typing import Any

import griffe


class PublicSignatures(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        """Flax makes a dataclass of every Linen module, which the source does not show."""
        if cls.path.startswith("jaxlstm.linen.") and cls.name != "RNN":  # RNN's fields are Flax's
            decorator = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(decorator, lineno=None, endlineno=None))

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        for parameter in list(cls.parameters):
            if parameter.name.startswith("_"):
                del cls.parameters[parameter.name]
