#!/usr/bin/env python3
"""Draws docs/performance.svg from the first table of docs/performance.md."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LABELS, PANEL, BAR, ROW, TOP = 200, 280, 215, 24, 44

table = next(block for block in (DOCS / "performance.md").read_text().split("\n\n") if block.startswith("|"))
header, _, *rows = ([cell.strip() for cell in line.split("|")[1:4]] for line in table.splitlines())
rates = [[int(cell.split()[0].replace(",", "")) for cell in row[1:]] for row in rows]
most, width, height = max(map(max, rates)), LABELS + 2 * PANEL, TOP + ROW * len(rows) + 8

parts = [f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>']
parts += [f'<text x="{LABELS + PANEL * panel}" y="26" font-weight="bold">{header[1 + panel]}</text>' for panel in (0, 1)]
for index, (row, pair) in enumerate(zip(rows, rates)):
    y, colour = TOP + ROW * index, "#2f5fe0" if "coordq" in row[0] else "#a9b0bd"
    parts.append(f'<text x="{LABELS - 10}" y="{y + 12}" text-anchor="end">{escape(row[0])}</text>')
    for panel, rate in enumerate(pair):
        x, length = LABELS + PANEL * panel, max(1, BAR * rate // most)
        parts.append(f'<rect x="{x}" y="{y}" width="{length}" height="16" fill="{colour}"/>')
        parts.append(f'<text x="{x + length + 6}" y="{y + 12}">{rate:,}</text>')
svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">'
(DOCS / "performance.svg").write_text("\n".join([svg, *parts, "</svg>\n"]))
