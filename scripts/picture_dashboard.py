"""Trains `tiny` with the dashboard in a real terminal, and saves a picture from late in the run.

    python scripts/picture_dashboard.py samples/stories.txt docs/dashboard.png

Needs tmux, Pillow and the DejaVu fonts.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import tmux
from commands import parser
from PIL import Image, ImageDraw, ImageFont

COLUMNS, ROWS = 100, 34
CELL_WIDTH, CELL_HEIGHT, MARGIN = 12, 24, 20
BACKGROUND, FOREGROUND = "#14171c", "#dde2e9"
ANSI = [BACKGROUND, "#f2777a", "#7fcf8b", "#f0c05a", "#6ea8f5", "#cf94e8", "#5cc8e0", FOREGROUND]
# The column and row of each bit of a Braille character.
BRAILLE = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]


@dataclass
class Pen:
    colour: str = FOREGROUND
    bold: bool = False
    dim: bool = False

    def obey(self, codes: Iterator[int]) -> None:
        for code in codes:
            if code in (0, 22):
                self.bold = self.dim = False
            if code in (0, 39):
                self.colour = FOREGROUND
            elif code == 38 and next(codes) == 5:
                self.colour = ANSI[next(codes) % 8]
            elif 30 <= code <= 37:
                self.colour = ANSI[code - 30]
            self.bold |= code == 1
            self.dim |= code == 2

    def ink(self) -> str:
        return "#6f7885" if self.dim else self.colour


def paint(screen: str) -> Image.Image:
    """Draws a screen that tmux captured with its escape codes."""
    size = (COLUMNS * CELL_WIDTH + 2 * MARGIN, ROWS * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, BACKGROUND)
    draw, pen = ImageDraw.Draw(image), Pen()
    fonts = [ImageFont.truetype(f"DejaVuSansMono{style}.ttf", 20) for style in ("", "-Bold")]
    for row, line in enumerate(screen.split("\n")):
        x, y = MARGIN, MARGIN + row * CELL_HEIGHT
        for codes, character in re.findall(r"\x1b\[([\d;]*)m|(.)", line):
            if not character:
                pen.obey(int(code or 0) for code in codes.split(";"))
                continue
            # The font has no Braille, which the curves are made of.
            if 0 <= (dots := ord(character) - 0x2800) < 256:
                for across, down in (BRAILLE[bit] for bit in range(8) if dots >> bit & 1):
                    draw.circle((x + 3 + 6 * across, y + 3 + 6 * down), 2, pen.ink())
            else:
                draw.text((x, y), character, pen.ink(), fonts[pen.bold])
            x += CELL_WIDTH
    return image


def main() -> None:
    options = parser(__doc__)
    for name in ("data", "picture"):
        options.add_argument(name, type=Path)
    options.add_argument("--steps", type=int, default=200)
    args = options.parse_args()

    def is_late(screen: str) -> bool:
        step = re.search(r"step (\d+)/.*%", screen)
        return step is not None and int(step[1]) >= 0.83 * args.steps

    with TemporaryDirectory() as folder:
        command = [args.anetrain, "train", "--dashboard", "--model", "tiny"]
        command += ["--data", args.data.resolve(), "--out", f"{folder}/run", "--steps", args.steps]
        command += ["--eval-every", args.steps // 10, "--save-every", args.steps // 5]
        command += ["--sample-tokens", 200]
        with tmux.window(command, COLUMNS, ROWS) as window:
            window.wait_for(is_late, seconds=1800)
            screen = window.screen("-e")
            window.wait_for(lambda text: "Pane is dead" in text, seconds=1800)
    paint(screen).quantize(32, Image.Quantize.MAXCOVERAGE).save(args.picture, optimize=True)


if __name__ == "__main__":
    main()
