"""`smoothciou check`."""

import json
import sys

from ..core import backends
from ..diagnostics.checks import describe_machine, run_checks


def main(given: list[str]) -> None:
    if unknown := set(given) - {"json", "no-speed"}:
        raise ValueError(f"check takes only --json and --no-speed, not {', '.join(unknown)}")
    machine, results, as_json = describe_machine(), [], "json" in given
    if not as_json:
        print(", ".join(f"{name} {text}" for name, text in machine.items()), flush=True)
    for result in run_checks(timed="no-speed" not in given):
        results.append(result)
        if not as_json:
            print("{status:<7}{device:<8}{backend:<11}{check:<15}{detail}".format(**result), flush=True)
    failures = sum(result["status"] == "FAILED" for result in results)
    no_gpu = "" if len(backends.devices()) > 1 else " torch sees no NVIDIA or AMD GPU, so only the CPU was checked."
    verdict = f"{failures} FAILED. Please report that with `smoothciou check --json`." if failures else "All passed."
    report = {"machine": machine, "results": results, "passed": not failures}
    print(json.dumps(report, indent=2) if as_json else verdict + no_gpu)
    if failures:
        sys.exit(1)
