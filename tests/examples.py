"""The Python examples of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_example(page, heading, **names):
    """The first one under a heading, with `names` defined. Returns all that it defines."""
    section = (ROOT / "docs" / f"{page}.md").read_text().split(f"# {heading}\n")[1]
    names["__name__"] = __name__
    exec(compile(BLOCK.search(section)[1], f"{page}.md", "exec"), names)
    return names
