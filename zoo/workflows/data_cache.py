"""Sharing prepared data between the configurations that one command tries."""

from dataclasses import replace

from zoo.data import ZooDataModule
from zoo.data.pipeline import PreparedData
from zoo.models import ZooModule
from zoo.utils.files import compute_digest
from zoo.utils.options import BATCHING, get_options


class PreparedDataCache:
    """Prepares training data once for all data modules that differ only in batching."""

    def __init__(self) -> None:
        self.entries: dict[str, PreparedData] = {}

    def prepare_data(self, model: ZooModule, data: ZooDataModule) -> str:
        """Prepare `data` for training `model`, and return the key of its entry."""
        fitted = data.attach_model(model)
        batching_options = get_options(type(data), BATCHING)
        options = {name: value for name, value in data.hparams.items() if name not in batching_options}
        key = compute_digest([options, fitted, replace(data.model_defaults, batch_size=0)])
        if key in self.entries:
            data.reuse_prepared_data(self.entries[key])
        data.prepare_stage("fit", model)
        assert data.prepared_data
        self.entries[key] = data.prepared_data
        return key
