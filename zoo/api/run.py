"""The result of the commands that train."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zoo.api import deployment, evaluation
from zoo.api.scores import Scores, render_report, render_scores
from zoo.errors import ZooError
from zoo.utils.formatting import format_path


@dataclass(frozen=True)
class Run:
    """A finished training run, as `zoo.fit` and `zoo.tune` return it.

    It can be passed wherever a checkpoint path is expected, and then means its best checkpoint.
    A notebook displays its scores and its report.

    Args:
        folder: The run directory, or None if the settings disabled checkpoints.
        scores: The best checkpoint's validation scores, by metric.
        config: The contents of config.yaml.
        split_names: The names of the run's splits, out of "train", "val" and "test".
        in_memory_data: The data frames and arrays that it was given, by split name.
        user_code: Its network, loss and metrics, by setting name.
        quiet: The default of its methods' `quiet` option.

    Example:
        >>> run = zoo.fit("tabular", train=houses, target="price")
        >>> run.scores["rmse"], run.test()["rmse"], run.predict(new_houses)[0]["prediction"]
    """

    folder: Path | None
    scores: dict[str, float]
    config: dict[str, Any] = field(repr=False)
    split_names: tuple[str, ...] = field(repr=False)
    in_memory_data: dict[str, Any] = field(repr=False)
    user_code: dict[str, Any] = field(repr=False)
    quiet: bool = field(repr=False, default=False)

    @property
    def ckpt_path(self) -> Path:
        """The path of best.ckpt. Raises `ZooError` if the run saved no checkpoint."""
        if self.folder is None:
            raise ZooError("This run saved no checkpoint.")
        return self.folder / "checkpoints" / "best.ckpt"

    def __fspath__(self) -> str:
        return str(self.ckpt_path)

    def test(self, data: Any = None, /, **options: Any) -> Scores:
        """Return the scores on the run's test set, or on `data`. `options` are those of `zoo.test`."""
        datasets = self.in_memory_data | ({} if data is None else {"test": data})
        return evaluation.test(self, **self._add_defaults(datasets | options))

    def validate(self, data: Any = None, /, **options: Any) -> Scores:
        """Return the scores on the run's validation set, or on `data`. `options` are those of `zoo.validate`."""
        datasets = self.in_memory_data | ({} if data is None else {"val": data})
        return evaluation.validate(self, **self._add_defaults(datasets | options))

    def predict(self, input: Any, **options: Any) -> Any:
        """Return the predictions for `input`. The arguments and the result are those of `zoo.predict`."""
        return deployment.predict(self, input, **self._add_defaults(options))

    def export(self, format: Any = "onnx", output: str | Path | None = None, **options: Any) -> Path | str:
        """Export the best checkpoint, and return the directory. The arguments are those of `zoo.export`."""
        return deployment.export(self, format, output, **self._add_defaults(options))

    def _add_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` with `quiet`, and with the run's custom classes, which the caller trusted to train."""
        from zoo.artifacts.run_directories import get_custom_classes

        settings = get_custom_classes(self.config) | self.user_code | options.get("settings", {})
        return {"quiet": self.quiet, **options, "settings": settings}

    def _repr_html_(self) -> str:
        table = render_scores(f"{format_path(self.folder or '.')}, on validation", self.scores)
        with suppress(ZooError):
            test_report = render_report(self.ckpt_path.parents[1] / "test")
            return table + (test_report or self.validate(quiet=True)._repr_html_())
        return table
