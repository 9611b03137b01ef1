#!/usr/bin/env python3
"""Judges completions of the same problems with math-verify, and compares each file with the first.

    qhost eval MODEL quantize=nvfp4 data=test.jsonl completions=before.jsonl
    qhost eval MODEL adapter=runs/grpo_text/adapter data=test.jsonl completions=after.jsonl
    tools/judge.py before.jsonl after.jsonl

A gain is "only format" as far as it vanishes under a lenient judge, which also passes a completion that has the
reference among its last three numbers, whatever it then calls its answer. It needs the package math-verify.
"""

import argparse
import json
import math
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from math_verify import parse, verify

NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")
LAST_NUMBERS = 3


@dataclass
class Verdict:
    reference: str
    right: bool
    nearly_right: bool
    rewarded: bool  # by qhost's own checker
    cut_off: bool


def numbers(text: str) -> list[float]:
    return [float(found.replace(",", "")) for found in NUMBER.findall(text)]


def judge(path: Path) -> list[Verdict]:
    verdicts = []
    for line in path.read_text(encoding="utf-8").rstrip("\n").split("\n"):
        record = json.loads(line)
        reference, completion = record["reference"], record["completion"]
        right = verify(parse(f"${reference}$"), parse(completion))
        wanted = numbers(reference)
        mentions = len(wanted) == 1 and wanted[0] in numbers(completion)[-LAST_NUMBERS:]
        rewarded, cut_off = record.get("reward") == 1, record.get("finish") == "length"
        verdicts.append(Verdict(reference, right, right or mentions, rewarded, cut_off))
    return verdicts


def gain(before: list[bool], after: list[bool]) -> tuple[float, float]:
    """The mean paired difference and its standard error, in points."""
    differences = [100 * (b - a) for a, b in zip(before, after, strict=True)]
    return statistics.mean(differences), statistics.stdev(differences) / math.sqrt(len(differences))


def row(name: str, verdicts: list[Verdict], first: list[Verdict]) -> str:
    strict, error = gain([v.right for v in first], [v.right for v in verdicts])
    lenient, _ = gain([v.nearly_right for v in first], [v.nearly_right for v in verdicts])
    cells = [
        name,
        f"{statistics.mean(v.right for v in verdicts):.1%}",
        f"{strict:+.1f} ± {error:.1f}" if verdicts is not first else "",
        f"{strict - lenient:+.1f}" if verdicts is not first else "",
        f"{statistics.mean(v.cut_off for v in verdicts):.1%}",
        f"{statistics.mean(v.rewarded == v.right for v in verdicts):.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    paths = parser.parse_args().files
    judged = [judge(path) for path in paths]
    for path, verdicts in zip(paths, judged, strict=True):
        if [v.reference for v in verdicts] != [v.reference for v in judged[0]]:
            parser.error(f"{path} doesn't answer the problems of {paths[0]}, in their order")
    print(
        f"| {len(judged[0]):,} problems | Right | Gain, points | Only format | Cut off | qhost's checker agrees |"
    )
    print("|---|---|---|---|---|---|")
    for path, verdicts in zip(paths, judged, strict=True):
        print(row(path.stem, verdicts, judged[0]))


if __name__ == "__main__":
    main()
