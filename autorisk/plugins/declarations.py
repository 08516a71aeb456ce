"""The class attributes of encoders, read-outs and tasks that validating a config needs. They need no torch.

`Encoder`, `Readout` and `Task` inherit and document them. A built-in plugin keeps its own in a separate base class, so
that `autorisk check` does not import the plugin itself; see `Registry.get_declaration`.
"""

from typing import Any, ClassVar

from autorisk.options import Options
from autorisk.plugins.settings import GeneralSettings


class EncoderDeclaration:
    Settings: ClassVar[type[Options]] = GeneralSettings
    readouts: ClassVar[tuple[str, ...]] = ("mean",)

    @classmethod
    def adjust(cls, shape: Any) -> None:
        """Set the defaults in `shape` that depend on other settings. Raise `ValueError` for an invalid combination."""


class ReadoutDeclaration:
    Settings: ClassVar[type[Options]] = Options
    any_encoder: ClassVar[bool] = True
    causal: ClassVar[bool] = False


class TaskDeclaration:
    Settings: ClassVar[type[Options]] = Options
    causal: ClassVar[bool] = False
