"""Writes csrc/kinds.h from the formulas. It is committed, since the extension is built without torch."""

import sys
from pathlib import Path

from ..codegen.printing import header

if __name__ == "__main__":
    path = Path(__file__).parents[2] / "csrc" / "kinds.h"
    if not path.parent.is_dir():
        sys.exit("run this in a checkout of the source: an installed package has no csrc/")
    path.write_text(header(), encoding="utf-8", newline="\n")
    print(f"Wrote {path}. Build the extension again: pip install --editable .")
