"""Opens a dataset as the class that data.custom_cls names."""

from typing import Any, SupportsIndex

from rldata.config import DataConfig, Plugin
from rldata.dataset.dataset import PromptDataset, PromptRows
from rldata.errors import ConfigError
from rldata.plugins import load_plugin

View = type[PromptRows[Any]]


def open_dataset(
    data_files: Any, processor: Any, data_config: Any = None, model_config: Any = None, view: View = PromptDataset
) -> Any:
    """`view` decides what an item is; the user's class, if there is one, decides how rows are edited."""
    settings = DataConfig.parse(data_config, "data")
    cls = _subclass(settings.custom_cls, view) if settings.custom_cls else view
    return cls(data_files, processor, settings, model_config=model_config)


def _subclass(plugin: Plugin, view: View) -> View:
    custom = load_plugin(plugin.path, plugin.name, "data.custom_cls")
    if not (isinstance(custom, type) and issubclass(custom, PromptDataset)):
        raise ConfigError(f"data.custom_cls: {plugin.name} must be a subclass of rldata.PromptDataset.")

    # A spawned worker cannot import a file's module by name, so it loads the plugin again.
    def reduce(self: Any, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _blank, (plugin, view), self.__dict__

    parents = (custom,) if issubclass(custom, view) else (view, custom)
    return type(custom.__name__, parents, {"__reduce_ex__": reduce})


def _blank(plugin: Plugin, view: View) -> Any:
    return object.__new__(_subclass(plugin, view))
