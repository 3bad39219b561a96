import re
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), ids=["numpy", "torch"])
def test_the_manual_runs(code):
    exec(code, {})  # noqa: S102
