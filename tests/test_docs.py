import re

import pytest
from emulator import ROOT

EXAMPLES = [
    pytest.param(code, id=f"{page.relative_to(ROOT)}-{index}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code):
    exec(code, {})
