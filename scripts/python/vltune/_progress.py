"""Shows a program's messages. In a notebook, the lines that tell progress become one bar."""

import html
import re
import sys
from typing import Any

STEP = re.compile(r"step (\d+)/(\d+) ")
SHARE = re.compile(r"[^:]+: (\d+)% of \d[^,;]*(, .* left)?$")


class Messages:
    def __init__(self) -> None:
        ipython = sys.modules.get("IPython")
        self.in_notebook = hasattr(ipython and ipython.get_ipython(), "kernel")
        self.bar: Any = None

    def show(self, line: str) -> None:
        if self.in_notebook and (step := STEP.match(line)):
            self.draw(int(step[1]), int(step[2]), line)
        elif self.in_notebook and (share := SHARE.match(line)):
            self.draw(int(share[1]), 100, line)
        else:
            print(line, file=sys.stderr, flush=True)

    def draw(self, done: int, total: int, line: str) -> None:
        from IPython.display import display

        bar = f'<progress value="{done}" max="{total}"></progress> <code>{html.escape(line)}</code>'
        forms = {"text/html": bar, "text/plain": line}
        if self.bar:
            self.bar.update(forms, raw=True)
        else:
            self.bar = display(forms, raw=True, display_id=True)
