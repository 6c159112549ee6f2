"""What a user hands to runs beside their settings: the data, and any networks of their own."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowkey.config.recipes import view_of
from lowkey.config.schema import Config
from lowkey.data.loading import Dataset, load_images
from lowkey.data.sources import Source
from lowkey.data.view import View
from lowkey.models import custom


class Inputs:
    """Keeps the decoded images from one run to the next. `factories` are by the model's name."""

    def __init__(self, source: Source, factories: Mapping[str, custom.Factory] | None = None):
        self.source, self.factories = source, {} if factories is None else factories
        self._loaded: dict[tuple[View, bool], Dataset] = {}

    def dataset(self, config: Config) -> Dataset:
        view, name = view_of(config, self.source), config.model.name
        if custom.is_custom(name):
            with torch.random.fork_rng([]):
                model = custom.make(name, self.factories.get(name), len(self.source.classes))
            view = replace(view, channels=custom.input_channels(model, view.channels))
        key = view, config.augment.crop == "resized"
        if key not in self._loaded:
            self._loaded[key] = load_images(self.source, view, uncropped=key[1])
            self._loaded[key].print_warnings()
        return self._loaded[key]
