"""Keeps private arguments out of the manual's reference. mkdocs.yml loads this."""

from typing import Any

import griffe


class PublicSignatures(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        for parameter in list(cls.parameters):
            if parameter.name.startswith("_"):
                del cls.parameters[parameter.name]
