"""The code blocks of docs/integrations.md."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def run_example(containing, names):
    """Run the one block that contains this text, with `names` as its globals."""
    blocks = re.findall(r"```python\n(.*?)```", _PAGE.read_text(), re.DOTALL)
    (block,) = [block for block in blocks if containing in block]
    exec(block, names)
    return names
