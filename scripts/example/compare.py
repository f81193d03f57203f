"""Sets the scores that `predict` gave before and after tuning side by side. Fails unless they rose."""

import json
import sys
from pathlib import Path
from statistics import mean

LEAST_GAIN = 0.5

before, after = ([json.loads(line) for line in Path(name).read_text().splitlines()] for name in sys.argv[1:3])
print(f"\n{after[0]['id']} says {after[0]['reference'].strip()}")
for name, answers in [("before", before), ("after", after)]:
    print(f"  {name + ':':7} {' '.join(answers[0]['prediction'].split())}")

print(f"\nAccuracy on {len(after)} held-out receipts   before   after")
gains = []
for score in after[0]["scores"]:
    old, new = (mean(answer["scores"][score] for answer in answers) for answers in (before, after))
    print(f"  {score:31}{old:8.0%}{new:8.0%}")
    gains.append(new - old)
sys.exit(min(gains) < LEAST_GAIN)
