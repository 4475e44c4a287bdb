"""What a run writes for TensorBoard and the profiler."""

import pytest
from helpers import find_latest_file, run_cli
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_and_the_profiler_write_into_the_run_directory(image_flags):
    flags = "--trainer.log_graph true --trainer.log_histograms true --trainer.profiler=pytorch"
    run_cli(f"fit --config tiny_cnn {image_flags} --data.batch_size 4 --trainer.max_epochs 1 {flags}")
    run_directory = find_latest_file().parent.parent
    events = EventAccumulator(str(run_directory)).Reload()
    tags = events.Tags()
    expected_scalars = {"train_loss", "lr", "val_accuracy", "gradient_norm", "samples_per_second", "best/accuracy"}
    assert expected_scalars <= set(tags["scalars"]) and {"confusion_matrix", "samples/0"} <= set(tags["images"])
    assert {"weights/network.head.weight", "gradients/network.head.weight"} <= set(tags["histograms"])
    assert tags["graph"] and events.PluginTagToContent("hparams") and list(run_directory.glob("*.pt.trace.json"))


@pytest.mark.parametrize("model_flags", ["vit", "vit_finetune", "tabular", "bilstm", "seq2seq"], indirect=True)
def test_each_network_logs_its_graph(model_flags):
    run_cli(f"fit {model_flags} --trainer.max_epochs 1 --trainer.log_graph true")
    assert EventAccumulator(str(find_latest_file().parent.parent)).Reload().Tags()["graph"]
