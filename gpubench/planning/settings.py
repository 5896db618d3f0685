"""A run's settings while it is planned, and which of them were typed as flags."""

from collections.abc import Collection, Mapping
from typing import Any


class Settings(dict[str, Any]):
    """The values by name. A setting that is absent has `RunConfig`'s default. The methods return changed copies."""

    def __init__(self, values: Mapping[str, Any], typed: Collection[str]) -> None:
        super().__init__(values)
        self._typed = typed

    @property
    def flags(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name in self._typed}

    def overridden(self, values: Mapping[str, Any]) -> "Settings":
        return Settings({**self, **values}, self._typed)

    def with_defaults(self, values: Mapping[str, Any]) -> "Settings":
        return self.overridden({name: value for name, value in values.items() if name not in self})

    def without(self, names: Collection[str]) -> "Settings":
        return Settings({name: value for name, value in self.items() if name not in names}, self._typed)
