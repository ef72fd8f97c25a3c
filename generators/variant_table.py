"""Rewrites the table at the end of docs/kernels.md:  python -m generators.variant_table"""

from pathlib import Path

from clinfer.schedule.scheduler import VARIANTS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "kernels.md"
MARK = "<!-- The rest is written by `make variant-table`. -->\n"


def needs_of(variant):
    needs = [f"`{name}`" for name in variant.needs]
    if variant.on != "any":
        needs.append(f"a {variant.on.upper()}")
    if not variant.takes_images:
        needs.append("buffers")
    if not variant.takes_halves:
        needs.append("fp32")
    return ", ".join(needs)


def page():
    lines = ["| Work | Variant | Serves | Needs |", "| --- | --- | --- | --- |"]
    for variant in sorted(VARIANTS.values(), key=lambda x: (x.work, x.rank, x.name)):
        lines.append(f"| {variant.work} | `{variant.name}` | {variant.serves} | {needs_of(variant)} |")
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
