"""DeepSpeed's convention: a folder for each tag, beside a file that names the latest."""

from __future__ import annotations

from pathlib import Path

LATEST = "latest"


def latest_in(root: Path) -> str | None:
    """ds_to_universal.py writes a file of its own, which later saves leave behind."""
    for name in (LATEST, f"{LATEST}_universal"):
        if (root / name).is_file():
            return (root / name).read_text(encoding="utf-8").strip()
    return None
