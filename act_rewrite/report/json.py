"""The report as strict JSON."""

import json

from act_rewrite.result import Result


def render(result: Result) -> str:
    return json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n"
