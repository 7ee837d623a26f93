"""From the names of tones to the colours of the current theme."""

from functools import lru_cache

from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.strip import Strip
from textual.theme import Theme

from kerneltui.tui.lines import Line, Span, clean, measure

# The background and the greys are on the 256-colour ramp, so the theme looks the same there.
THEME = Theme(
    name="kerneltui",
    primary="#5fafff",
    secondary="#af87ff",
    accent="#afd75f",
    success="#5fd7af",
    warning="#ffd75f",
    error="#ff8787",
    foreground="#dadada",
    background="#121212",
    surface="#1c1c1c",
    panel="#303030",
)


class Palette:
    def __init__(self, theme: Theme, colourless: bool) -> None:
        self._styles: dict[str, Style] = {}
        self._strip = lru_cache(512)(self._strip_of)  # a line that only scrolls keeps its escape codes
        colours = {
            "best": theme.accent, "good": theme.success, "bad": theme.error, "warn": theme.warning,
            "info": theme.primary, "operator": theme.secondary,
        }  # fmt: skip
        hues = {tone: Color.parse(colour or theme.primary) for tone, colour in colours.items()}
        self._tones = {"bold": Style(bold=True), "strike": Style(strike=True), "underline": Style(underline=True)}
        self._tones["match"] = Style(reverse=True, bold=True)
        if theme.ansi or colourless:
            self._use_terminal_colours(hues)
            if colourless:
                self._tones = {tone: style.without_color for tone, style in self._tones.items()}
        else:
            self._use_theme_colours(theme, hues)

    def _use_terminal_colours(self, hues: dict[str, Color]) -> None:
        self._base = Style()
        self._tones |= {tone: Style(color=hue.rich_color) for tone, hue in hues.items()}
        self._tones |= {"muted": Style(dim=True), "faint": Style(dim=True), "band": Style()}
        self._tones |= {"cursor": Style(color="default", reverse=True, dim=False), "resting": Style(bold=True)}
        self._tones |= {"added": Style(color="green"), "removed": Style(color="red")}

    def _use_theme_colours(self, theme: Theme, hues: dict[str, Color]) -> None:
        variables = theme.to_color_system().generate()
        ground, ink = Color.parse(variables["background"]), Color.parse(variables["foreground"])
        self._base = Style(color=ink.rich_color, bgcolor=ground.rich_color)
        for tone, hue in hues.items():
            # Some themes choose these as backgrounds, too close to the page to read as text.
            readable = hue if abs(hue.brightness - ground.brightness) > 0.35 else hue.blend(ink, 0.45)
            self._tones[tone] = Style(color=readable.rich_color)
        for tone, share in {"muted": 0.65, "faint": 0.35}.items():
            self._tones[tone] = Style(color=ground.blend(ink, share).rich_color)
        grounds = {
            "cursor": (ink, 0.2), "resting": (ink, 0.1), "band": (ink, 0.1),
            "added": (hues["good"], 0.14), "removed": (hues["bad"], 0.14),
        }  # fmt: skip
        for tone, (hue, share) in grounds.items():
            self._tones[tone] = Style(bgcolor=ground.blend(hue, share).rich_color)

    def style(self, tones: str) -> Style:
        if tones not in self._styles:
            self._styles[tones] = Style.chain(self._base, *(self._tones[tone] for tone in tones.split()))
        return self._styles[tones]

    def strip(self, line: Line) -> Strip:
        """The one way from a line to the terminal."""
        return self._strip(tuple(line))

    def _strip_of(self, line: tuple[Span, ...]) -> Strip:
        merged: Line = []
        for text, tones in line:
            if merged and merged[-1][1] == tones:
                merged[-1] = merged[-1][0] + text, tones
            elif text:
                merged.append((text, tones))
        return Strip([Segment(clean(text), self.style(tones)) for text, tones in merged], measure(merged))
