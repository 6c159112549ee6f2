"""What a user hands to runs beside their settings: the data, and any networks of their own."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowkey.audit.probe import mirroring_is_safe
from lowkey.config.recipes import view_of
from lowkey.config.schema import Config
from lowkey.data import exposure
from lowkey.data.loading import Dataset, load_images
from lowkey.data.related import with_named_groups, with_related
from lowkey.data.sources import Source
from lowkey.models import custom


class Inputs:
    """Keeps the decoded images from one run to the next. `factories` are by the model's name."""

    def __init__(
        self,
        source: Source,
        factories: Mapping[str, custom.Factory] | None = None,
        choice: str = "",
    ):
        self.choice = choice  # why the recipe was chosen, if a trial did that
        self.source, self.factories = source, {} if factories is None else factories
        self._loaded: dict[tuple[object, ...], Dataset] = {}
        self._mirrorable: dict[int, bool] = {}  # by the id of a loaded data set

    def dataset(self, config: Config) -> Dataset:
        view, name = view_of(config, self.source), config.model.name
        if custom.is_custom(name):
            with torch.random.fork_rng([]):
                model = custom.make(name, self.factories.get(name), len(self.source.classes))
            view = replace(view, channels=custom.input_channels(model, view.channels))
        data, uncropped = config.data, config.augment.crop == "resized"
        key = view, uncropped, data.levels, data.groups, bool(config.model.init)
        if key not in self._loaded:
            if not config.model.init:  # whose view has been fitted already
                expose = exposure.fitted if data.levels == "fitted" else exposure.by_type
                view = expose(view, self.source.leading)
            dataset = load_images(self.source, view, uncropped=uncropped)
            if data.groups == "related" or data.group_column:
                dataset = with_named_groups(dataset, self.source)
            self._loaded[key] = with_related(dataset) if data.groups == "related" else dataset
            self._loaded[key].print_warnings()
        return self._loaded[key]

    def can_mirror(self, dataset: Dataset) -> bool:
        """Asked once for all the runs of a study, since the probe takes most of a second."""
        if id(dataset) not in self._mirrorable:
            self._mirrorable[id(dataset)] = mirroring_is_safe(dataset.splits["train"])
        return self._mirrorable[id(dataset)]
