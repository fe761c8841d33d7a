"""The figures of every row measured so far, and the table that they make."""

import json
import statistics
from pathlib import Path

from drivers import Figures
from rows import ROWS, Line

KAFKA, FLUSHING, RINGWAKE = "Kafka", "Kafka flushing", "Ringwake"
# Each repeat's figures, by side.
Results = dict[str, list[Figures]]


def save(out: Path, name: str, results: Results) -> None:
    (out / f"{name}.figures").write_text(json.dumps(results, indent=1))


def rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def spread(values: list[float]) -> str:
    few = ", two runs" if len(values) == 2 else ""
    ends = f" ({rounded(min(values))} to {rounded(max(values))}{few})" if len(values) > 1 else " (one run)"
    return rounded(statistics.median(values)) + ends if values else ""


def cells(line: Line, results: Results) -> list[str]:
    ours, theirs, flushing = (
        [run[line.figure] for run in results.get(side, [])] for side in [RINGWAKE, KAFKA, FLUSHING]
    )
    verdict = ["", ""]
    if ours and theirs and line.target and statistics.median(theirs):
        ratio = statistics.median(ours) / statistics.median(theirs)
        is_met = ratio >= line.target if line.more_is_better else ratio <= line.target
        bound = f"{'≥' if line.more_is_better else '≤'} {line.target:.2g}"
        verdict = [
            f"{ratio:#.2g}".rstrip(".") if ratio < 100 else rounded(ratio),
            bound if is_met else f"{bound}, **missed**",
        ]
    if ours and line.most:
        verdict[1] = f"at most {line.most}{'' if statistics.median(ours) <= line.most else ', **missed**'}"
    return [
        line.title,
        spread(ours),
        spread(theirs),
        *verdict,
        rounded(statistics.median(flushing)) if flushing else "",
    ]


def markdown(out: Path) -> str:
    saved: dict[str, Results] = {path.stem: json.loads(path.read_text()) for path in sorted(out.glob("*.figures"))}
    lines = [["Workload", RINGWAKE, KAFKA, "Ratio", "Target", FLUSHING], ["---"] * 6]
    lines += [cells(line, saved[row.name]) for row in ROWS if row.name in saved for line in row.lines]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    for name in sorted(saved.keys() - {row.name for row in ROWS}):
        runs = saved[name][RINGWAKE]
        text += f"\n{name}:\n" + "".join(
            f"- {figure}: {spread([run[figure] for run in runs])}\n" for run in runs[:1] for figure in run
        )
    return text
