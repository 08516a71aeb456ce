"""Lookup of plugin classes by name: built-in, registered at run time, or installed as entry points."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from autorisk.errors import InputError, suggest_name
lazy from autorisk.plugins import Encoder, Field, Readout, Task


class Registry[Plugin]:
    """The plugin classes of one entry point group. Each class is imported on first use.

    Args:
        group: The entry point group.
        display_name: The name of this plugin type in error messages.
        package: The package of the built-in plugins. The default is `group`.
        **builtin_targets: For each built-in name, `module:Class` relative to `package`.
    """

    def __init__(self, group: str, display_name: str, package: str = "", /, **builtin_targets: str) -> None:
        self._group = group
        self._package = package or group
        self._display_name = display_name
        self.builtin_entry_points = {
            name: EntryPoint(name, f"{self._package}.{target}", group) for name, target in builtin_targets.items()
        }
        self._registered: dict[str, type[Plugin]] = {}

    def register(self, name: str) -> Callable[[type[Plugin]], type[Plugin]]:
        """Return a class decorator that registers a plugin defined in a script or notebook."""

        def add_plugin(plugin_class: type[Plugin]) -> type[Plugin]:
            self._registered[name] = plugin_class
            return plugin_class

        return add_plugin

    def list_names(self) -> list[str]:
        """Return the names of all plugins in this group."""
        return list({**self.builtin_entry_points, **self._find_installed_entry_points(), **self._registered})

    def validate_name(self, name: str, config_key: str) -> None:
        """Raise `InputError` at `config_key` if no plugin has this `name`. No plugin is imported."""
        if name in self.builtin_entry_points:
            return
        known_names = self.list_names()
        if name not in known_names:
            hint = suggest_name(name, known_names)
            raise InputError(f"{config_key}: no {self._display_name} {name!r} is installed; {hint}")

    def get(self, name: str, config_key: str = "model") -> type[Plugin]:
        """Import and return the plugin class `name`. `config_key` prefixes the error for an unknown name."""
        self.validate_name(name, config_key)
        if name in self._registered:
            return self._registered[name]
        entry_point = self.builtin_entry_points.get(name) or self._find_installed_entry_points()[name]
        return entry_point.load()

    def get_declaration(self, name: str, config_key: str = "model") -> Any:
        """Return a class with the plugin's `Settings` and compatibility attributes, if possible without torch.

        A built-in encoder, read-out or task `X` inherits them from `XDeclaration` in its package's `declarations`.
        """
        if name in self._registered or name not in self.builtin_entry_points:
            return self.get(name, config_key)
        class_name = self.builtin_entry_points[name].attr
        return getattr(import_module(f"{self._package}.declarations"), f"{class_name}Declaration")

    def _find_installed_entry_points(self) -> dict[str, EntryPoint]:
        return {entry_point.name: entry_point for entry_point in entry_points(group=self._group)}


FIELDS: Registry[Field] = Registry(
    "autorisk.fields",
    "field kind",
    category="category:CategoryField",
    amount="amount:AmountField",
    time="time:TimeField",
    text="text.field:TextField",
)
ENCODERS: Registry[Encoder] = Registry(
    "autorisk.encoders",
    "encoder",
    autorisk="blocks:AutoRisk",
    conv="blocks:ConvolutionOnly",
    attention="blocks:AttentionOnly",
    bert="bert:Bert",
    gru="gru:Gru",
    none="readouts:NoEncoder",
)
READOUTS: Registry[Readout] = Registry(
    "autorisk.readouts",
    "read-out",
    "autorisk.encoders",
    cutoff="readouts:CutoffReadout",
    mean="readouts:MeanPooling",
    cls="readouts:ClsToken",
    text_profile="readouts:TfidfTextPooling",
)
TASKS: Registry[Task] = Registry(
    "autorisk.tasks",
    "task",
    mlm="mlm:Mlm",
    next_event="next_event:NextEvent",
    quick_thought="quick_thought:QuickThought",
    forecast="forecast:Forecast",
    supervised="supervised:Supervised",
)
