"""The tables and the chart of a run."""

import re
import statistics

from comparison import serving
from comparison.cells import MIXTURE, USUAL
from comparison.engines import ENGINES
from comparison.models import MIXTURE_LAYERS

_COLOURS = dict(zip(ENGINES, ("#2f6fde", "#e08a2e", "#35a47a", "#b55fc4", "#8a8a92"), strict=True))
_MARKED = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.DOTALL)


def _figure(speed):
    return f"{speed:.0f}" if speed >= 100 else f"{speed:.1f}"


def _with_spread(speeds):
    middle = statistics.median(speeds)
    return f"{_figure(middle)} ±{(max(speeds) - min(speeds)) / 2 / middle:.0%}"


def _table(heads, rows):
    return [
        "",
        f"| {' | '.join(heads)} |",
        "|---" + "|---:" * (len(heads) - 1) + "|",
        *(f"| {' | '.join(it)} |" for it in rows),
    ]


def _row(label, cell, names):
    speeds = cell["speeds"]
    ratios = [ours / theirs for ours, theirs in zip(speeds["Abreast"], speeds["llama.cpp"], strict=True)]
    ratio = f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
    share = f"{statistics.median(speeds['Abreast']) / cell['limit']:.0%}"
    return [label, *(_with_spread(speeds[it]) if it in speeds else "" for it in names), ratio, share]


def tables(run):
    peaks = {key: statistics.median(row["peaks"][key] for row in run["rows"]) / 1e9 for key in run["rows"][0]["peaks"]}
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [
        f"{run['machine']}; {run['rounds']} rounds. In the same run, memory gave {peaks['bandwidth']:.0f} GB/s, and "
        f"the cores {peaks['floats']:.0f} GMAC/s in float32, {peaks['shorts']:.0f} in int16 and "
        f"{peaks['bytes']:.0f} in bytes"
        + (f", or {peaks['amx']:.0f} with AMX" if peaks["amx"] else "")
        + f". Peers: {versions}."
    ]
    for model in dict.fromkeys(row["model"] for row in run["rows"]):
        cells = {
            f"{row['precision']}, {name}": cell
            for row in run["rows"]
            if row["model"] == model
            for name, cell in row["cells"].items()
        }
        names = [it for it in ENGINES if any(it in cell["speeds"] for cell in cells.values())]
        title = f"{model}, {MIXTURE_LAYERS} layers" if model == MIXTURE else model
        heads = [f"{title}, tokens/s", *names, "times llama.cpp", "of the limit"]
        lines += _table(heads, [_row(label, cell, names) for label, cell in cells.items()])
    if served := run.get("serving"):
        rows = [[label, *(_figure(it[label]) for it in served.values())] for label in serving.FIGURES]
        lines += _table([f"serving {serving.CLIENTS} clients", *served], rows)
    return "\n".join(lines) + "\n"


def chart(run):
    """The rows in 4 bits, and the one that all engines run. A panel's longest bar is its fastest engine."""
    parts, y = [], 44

    def text(x, y, words, style=""):
        parts.append(f'<text x="{x:.0f}" y="{y}" {style}>{words}</text>')

    def bar(x, y, width, name):
        parts.append(f'<rect x="{x}" y="{y}" width="{width:.1f}" height="11" fill="{_COLOURS[name]}"/>')

    for index, name in enumerate(ENGINES):
        bar(170 + 135 * index, 8, 11, name)
        text(186 + 135 * index, 18, name)
    text(8, 18, run["machine"].partition(" (")[0])
    for column, cell in enumerate(USUAL):
        text(170 + 225 * column, y - 4, f"{cell}, tokens/s", 'font-weight="bold"')
    for row in run["rows"]:
        if "4" not in row["precision"] and len(row["cells"][USUAL[0]]["speeds"]) < len(ENGINES):
            continue
        text(8, y + 14, f"{row['model']}, {row['precision']}", 'font-weight="bold"')
        if row["model"] == MIXTURE:
            text(8, y + 27, f"cut to {MIXTURE_LAYERS} layers")
        for column, cell in enumerate(USUAL):
            speeds = {name: statistics.median(it) for name, it in row["cells"][cell]["speeds"].items()}
            for place, (name, speed) in enumerate(speeds.items()):
                x, width = 170 + 225 * column, 175 * speed / max(speeds.values())
                bar(x, y + 4 + 13 * place, width, name)
                text(x + width + 4, y + 14 + 13 * place, _figure(speed))
        y += 13 * len(speeds) + 14
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 {y}" font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect width="850" height="{y}" fill="#fff"/>', *parts, "</svg>\n"])


def write_docs(run, docs):
    page = docs / "benchmarks.md"
    page.write_text(_MARKED.sub(lambda _: tables(run), page.read_text(encoding="utf-8")), encoding="utf-8")
    (docs / "speed.svg").write_text(chart(run))
