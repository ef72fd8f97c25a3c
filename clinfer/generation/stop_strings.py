"""Ends a reply's text at a stop string, whichever tokens spell it."""

from collections.abc import Sequence


class StopStrings:
    """Holds back the text that may turn out to start one."""

    def __init__(self, strings: Sequence[str], *, are_shown: bool, before: str = "") -> None:
        """A string may start in the text `before` the reply. One that is shown keeps all its last token."""
        self._strings, self._are_shown, self.is_met = strings, are_shown, False
        self._held, self._is_visible = "", list[bool]()
        self._hold(before, is_visible=False)
        self._release(self._open_start())

    def _hold(self, text: str, *, is_visible: bool) -> None:
        self._held += text
        self._is_visible += [is_visible] * len(text)

    def _release(self, count: int) -> str:
        text = "".join(letter for letter, shows in zip(self._held[:count], self._is_visible) if shows)
        self._held, self._is_visible = self._held[count:], self._is_visible[count:]
        return text

    def _open_start(self) -> int:
        """Of the longest end of the text that more text can make a stop string."""
        end = len(self._held)
        starts = (
            at
            for string in self._strings
            for at in range(max(end - len(string) + 1, 0), end)
            if string.startswith(self._held[at:])
        )
        return min(starts, default=end)

    def add(self, text: str, special: str = "") -> str:
        """What can be shown now. The spelling of a `special` token counts, and is never shown."""
        known = len(self._held)
        self._hold(text, is_visible=True)
        self._hold(special, is_visible=False)
        found = (self._held.find(string, max(known - len(string) + 1, 0)) for string in self._strings)
        if (start := min((at for at in found if at >= 0), default=None)) is None:
            return self._release(self._open_start())
        self.is_met = True
        return self._release(len(self._held) if self._are_shown else start)

    def finish(self, text: str) -> str:
        """The rest, with the reply's last `text`."""
        last = "" if self.is_met else self.add(text)
        return last if self.is_met else last + self._release(len(self._held))
