"""Shows the demo's first answers and counts the right ones. Fails if the model has not learned its task."""

import json
import sys
from pathlib import Path

answers = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
print()
for answer in answers[:5]:
    print(
        f"unseen/{answer['record']}.png is {answer['reference']!r}; the model says {answer['prediction']!r}"
    )
right = sum(answer["prediction"] == answer["reference"] for answer in answers)
print(f"{right} of {len(answers)} unseen pictures answered right")
sys.exit(right < 0.9 * len(answers))
