"""Short texts from Debian's `fortunes` package, labelled by the file that each is in."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/games/fortunes")

# No file is in both.
DEV = (
    *("art", "definitions", "drugs", "education", "kids"),
    *("knghtbrd", "love", "men-women", "riddles", "tao"),
)
HELD_OUT = (
    *("computers", "food", "law", "literature", "perl"),
    *("politics", "science", "sports", "startrek", "zippy"),
)


def load(files: Sequence[str], each: int = 300) -> tuple[list[str], np.ndarray]:
    """Up to `each` texts of every file, and for each text the index of its file."""
    if missing := [name for name in files if not (FOLDER / name).is_file()]:
        raise FileNotFoundError(
            f"The fine-tuning tasks read {', '.join(missing)} in {FOLDER}. Install them with"
            " `apt-get install fortunes`, or choose other families with `--tasks`."
        )
    rng = np.random.default_rng(0)
    labels: dict[str, int] = {}  # Keyed by text, so that a repeat cannot be in both halves.
    for label, name in enumerate(files):
        entries = (FOLDER / name).read_text("utf-8", "replace").split("\n%\n")
        texts = [" ".join(entry.split()) for entry in entries if entry.strip("%\n ")]
        labels |= {texts[i]: label for i in rng.permutation(len(texts))[:each]}
    return list(labels), np.array(list(labels.values()))
