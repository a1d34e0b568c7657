"""Bars of each job's time and memory, as SVG."""

from jobs import Run

COLOURS = {
    "candle-fsdp": "#d9730d",
    "Unsharded PyTorch": "#b4bcc6",
    "FSDP2": "#56606c",
    "FSDP2, compiled": "#848e9a",
    "candle-fsdp, bf16": "#f0a860",
    "FSDP2, bf16": "#56606c",
}
PANELS = {"seconds": "Seconds a step", "gibibytes": "Peak memory, GiB"}
FONT = 'font-family="sans-serif" font-size="13"'
WIDTH, LABELS, PANEL, LONGEST_BAR, ROW, TOP = 840, 220, 310, 255, 20, 44


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def draw(jobs: dict[str, dict[str, Run]]) -> str:
    """Each job has its own scale, which starts at zero."""
    sides = [name for name in COLOURS if all(name in runs for runs in jobs.values())]
    bold, pitch = 'font-weight="bold"', (len(sides) + 1) * ROW
    shapes = [
        text(LABELS + column * PANEL, 26, f"{title} (less is better)", bold)
        for column, title in enumerate(PANELS.values())
    ]
    for index, (job, runs) in enumerate(jobs.items()):
        shapes.append(text(12, TOP + index * pitch + 13, job, bold))
        for row, name in enumerate(sides):
            y = TOP + index * pitch + row * ROW
            shapes.append(text(LABELS - 8, y + 13, name, 'text-anchor="end"'))
            for column, field in enumerate(PANELS):
                x, value = LABELS + column * PANEL, getattr(runs[name], field)
                width = LONGEST_BAR * value / max(getattr(runs[side], field) for side in sides)
                size = f'width="{width:.0f}" height="{ROW - 4}"'
                shapes.append(f'<rect x="{x}" y="{y}" {size} fill="{COLOURS[name]}"/>')
                shapes.append(text(x + width + 6, y + 13, f"{value:.1f}"))
    size = f'width="{WIDTH}" height="{TOP + len(jobs) * pitch}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {FONT}>',
            f'<rect {size} fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
