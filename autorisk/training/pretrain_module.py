"""The module that pretraining optimizes: the model together with the heads of its tasks."""

import torch
from torch import Tensor, nn

from autorisk.batch import Batch
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inputs.forecast_targets import WindowAggregator, compute_forecast_shape
from autorisk.model.settings import EnabledTask
from autorisk.plugins import Task, TaskContext


class PretrainModule(nn.Module):
    """Runs one forward pass for all tasks, and returns the weighted sum of their losses.

    Args:
        model: The model to train.
        enabled_tasks: The result of `resolve_tasks`.
        class_counts: The number of classes of each target, for a supervised task.
    """

    def __init__(self, model: EmbeddingModel, enabled_tasks: dict[str, EnabledTask], class_counts: list[int]) -> None:
        super().__init__()
        self.model = model
        self._loss_weights = {name: task.weight for name, task in enabled_tasks.items()}
        forecast_shape = compute_forecast_shape(model.temporal_featurizer) if model.temporal_featurizer else None
        tasks = {
            name: task.task_class.create(TaskContext(model.settings, task.settings, class_counts, forecast_shape))
            for name, task in enabled_tasks.items()
        }
        self.tasks: dict[str, Task] = nn.ModuleDict(tasks)  # type: ignore[assignment]
        self.window_aggregator = WindowAggregator(model.temporal_featurizer) if model.temporal_featurizer else None

    @property
    def supports_padding(self) -> bool:
        """Whether all plugins accept batches that are padded to static shapes."""
        network = self.model.network
        field_embeddings = [field for source in network.sources for field in source.fields]
        plugins = [network.readout, *field_embeddings, *self.tasks.values()]
        return network.encoder.fixed_shape and all(plugin.supports_padding for plugin in plugins)

    def add_device_features(self, batch: Batch) -> Batch:
        """Return `batch` with the decayed counts and the forecast targets of a causal model."""
        batch = self.model.network.add_decayed_counts(batch)
        if not self.window_aggregator or not batch.forecast_windows:
            return batch
        with torch.autocast(batch.user.device.type, enabled=False):
            return batch._replace(future=self.window_aggregator(batch))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the total `loss`, and each task's metrics under the keys `TASK_METRIC`."""
        network = self.model.network
        batch = self.add_device_features(batch)
        encoded = network(batch)
        metrics = {
            f"{task_name}_{metric_name}": value
            for task_name, task in self.tasks.items()
            for metric_name, value in task(batch, encoded, network.compute_field_losses).items()
        }
        loss = torch.stack([weight * metrics[f"{name}_loss"] for name, weight in self._loss_weights.items()]).sum()
        return {"loss": loss, **metrics}
