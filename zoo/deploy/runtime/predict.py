"""Print a line of JSON for each input, with the columns that `zoo predict` writes."""

import argparse
import json
import sys
from pathlib import Path

from zoo.deploy.runtime.model import ExportedModel
from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.readers import ReadOptions
from zoo.utils.formatting import format_cli_message
from zoo.utils.log import redirect_logs
from zoo.utils.options import READING, get_options, pop_options
from zoo.utils.scalars import parse_bool


def parse_bool_flag(text: str) -> bool:
    if (value := parse_bool(text)) is None:
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return value


def build_parser() -> argparse.ArgumentParser:
    """Return a parser with the prediction options and read options of `zoo predict`."""
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("input", type=Path, help="A file or directory.")
    parser.add_argument("--carry", help="The columns to copy into the output, such as an ID.")
    parser.add_argument("--skip_unreadable", type=parse_bool_flag, help="Log unreadable images and omit them.")
    parser.add_argument("--data.text", "--data.source", "--data.image", dest="column", help="The input column.")
    for prefix, options in (("--", get_options(PredictionOptions)), ("--data.", get_options(ReadOptions, READING))):
        for name, option in options.items():
            parse_value = parse_bool_flag if option.value_type is bool else option.value_type
            parser.add_argument(prefix + name, dest=name, type=parse_value, help=option.help.replace("%", "%%"))
    return parser


def main() -> None:
    arguments = vars(build_parser().parse_args())
    try:
        options = PredictionOptions(**pop_options(PredictionOptions, arguments))
        with redirect_logs(lambda _, topic, text: print(f"{topic}: {format_cli_message(text)}", file=sys.stderr)):
            for row in ExportedModel(Path(__file__).parent).predict(arguments.pop("input"), options, **arguments):
                print(json.dumps(row))
    except ZooError as error:
        print(f"Error: {format_cli_message(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
