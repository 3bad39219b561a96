import logging
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("python", "pytorch")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_manual_runs(example, caplog):
    # This also restores the level that an example sets.
    caplog.set_level(logging.WARNING, "tenweft")
    exec(EXAMPLES[example], {})  # noqa: S102
