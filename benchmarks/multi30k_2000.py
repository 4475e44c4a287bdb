"""Write the `multi30k_2000` dataset: Multi30k with only its first 2,000 training pairs.

Usage: multi30k_2000.py DATA_DIRECTORY
"""

import sys
from pathlib import Path

PAIR_COUNTS = {"train": 2000, "val": None, "test2016": None}

if __name__ == "__main__":
    source_directory, output_directory = (Path(sys.argv[1], name) for name in ("multi30k", "multi30k_2000"))
    output_directory.mkdir(exist_ok=True)
    for stem, pair_count in PAIR_COUNTS.items():
        for file_name in (f"{stem}.en", f"{stem}.de"):
            lines = (source_directory / file_name).read_bytes().splitlines(keepends=True)
            (output_directory / file_name).write_bytes(b"".join(lines[:pair_count]))
