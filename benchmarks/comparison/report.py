"""The table and the chart, from the medians of a run."""

import re

from comparison.cells import CELLS, PRECISIONS
from comparison.engines import ENGINES

TARGETS = {  # times llama.cpp, for each precision
    "135M": dict(zip(CELLS, [(1.6, 2.3, 2.3), (1.5, 2.0, 1.5), (2.0, 3.0, 3.0), (2.5, 2.5, 2.5)], strict=True)),
    "1B": dict(zip(CELLS, [(1.6, 1.9, 1.5), (1.2, 1.4, 1.2), (1.6, 2.2, 2.2), (1.5, 1.5, 1.5)], strict=True)),
}
_SHARE = 0.85
_COLOURS = dict(zip(ENGINES, ("#2f6fde", "#e08a2e", "#35a47a", "#b55fc4", "#8a8a92"), strict=True))
_MARKED = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.DOTALL)


def _figure(speed):
    return "" if speed is None else f"{speed:.0f}" if speed >= 100 else f"{speed:.1f}"


def table(run):
    bandwidth, real, shorts, small = (value / 1e9 for value in run["peaks"])
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [
        f"{run['machine']}; medians of {run['rounds']} rounds. In the same run, memory gave {bandwidth:.0f} GB/s, "
        f"and the cores {real:.0f} GMAC/s in float32, {shorts:.0f} in int16 and {small:.0f} in int8. "
        f"Peers: {versions}."
    ]
    for model, precisions in run["speeds"].items():
        heads = [f"{model}, tokens/s", *ENGINES, "times llama.cpp", "of the limit", "target"]
        lines += ["", f"| {' | '.join(heads)} |", "|---" + "|---:" * (len(heads) - 2) + "|---|"]
        for precision, cells in precisions.items():
            for cell, speeds in cells.items():
                best = max(speeds.get(name, 0) for name in ENGINES)
                row = [f"**{_figure(best)}**" if speeds.get(it) == best else _figure(speeds.get(it)) for it in ENGINES]
                ratio, share = speeds["Abreast"] / speeds["llama.cpp"], speeds["share"]
                target = TARGETS[model][cell][PRECISIONS.index(precision)]
                verdict = f"{target}: {'met' if ratio >= target or share >= _SHARE else 'missed'}"
                lines.append(f"| {precision}, {cell} | {' | '.join(row)} | {ratio:.2f} | {share:.0%} | {verdict} |")
    return "\n".join(lines) + "\n"


def chart(run):
    """A row for each model and precision, and a panel for each cell. A panel's longest bar is its fastest engine."""
    parts, y = [], 44

    def text(x, y, words, style=""):
        parts.append(f'<text x="{x:.0f}" y="{y}" {style}>{words}</text>')

    def bar(x, y, width, name):
        parts.append(f'<rect x="{x}" y="{y}" width="{width:.1f}" height="11" fill="{_COLOURS[name]}"/>')

    for index, name in enumerate(ENGINES):
        bar(110 + 140 * index, 8, 11, name)
        text(126 + 140 * index, 18, name)
    for column, cell in enumerate(CELLS):
        text(110 + 185 * column, y - 4, f"{cell}, tokens/s", 'font-weight="bold"')
    for model, precisions in run["speeds"].items():
        for precision, cells in precisions.items():
            text(8, y + 14, f"{model}, {precision}", 'font-weight="bold"')
            for column, speeds in enumerate(cells.values()):
                names = [name for name in ENGINES if name in speeds]
                for row, name in enumerate(names):
                    x, width = 110 + 185 * column, 135 * speeds[name] / max(speeds[it] for it in names)
                    bar(x, y + 4 + 13 * row, width, name)
                    text(x + width + 4, y + 14 + 13 * row, _figure(speeds[name]))
            y += 13 * len(names) + 14
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 {y}" font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect width="850" height="{y}" fill="#fff"/>', *parts, "</svg>\n"])


def write_docs(run, docs):
    page = docs / "benchmarks.md"
    page.write_text(_MARKED.sub(lambda _: table(run), page.read_text(encoding="utf-8")), encoding="utf-8")
    (docs / "speed.svg").write_text(chart(run))
