"""Which pages of a cache are in use, and which full ones a text can share. Nothing here touches a device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

PAGE = 32  # tokens
_FEWEST_PAGES = 16

Content = tuple["Page | None", tuple[int, ...]]  # the page before, and its own tokens


@dataclass(eq=False)
class Page:
    """A place that is used again becomes a new Page, so no content can name a page that has changed."""

    number: int
    users: int = 1
    content: Content | None = None  # once others may share it


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pages:
    """At most `most`. Full pages stay when their texts end, but the pool grows for them only to `kept`."""

    def __init__(self, most: int, kept: int) -> None:
        self._most, self._kept = most, min(kept, most)
        self.size = self.in_use = 0
        self._free: list[int] = []
        self._shared: dict[Content, Page] = {}
        self._unused: dict[
            Page, None
        ] = {}  # the next to go first, and so a page before those that it follows

    @property
    def available(self) -> int:
        return self._most - self.in_use

    def take(self) -> Page:
        """One must be `available`."""
        if not self._free and (self.size < self._kept or not self._unused):
            limit = self._kept if self.size < self._kept else self._most
            old, self.size = self.size, min(max(2 * self.size, _FEWEST_PAGES), limit)
            self._free += reversed(range(old, self.size))
        if not self._free:
            del self._unused[page := next(iter(self._unused))]
            assert page.content is not None
            self._free.append(self._shared.pop(page.content).number)
        self.in_use += 1
        return Page(self._free.pop())

    def prefix(self, text: Sequence[int]) -> Iterator[Page]:
        """The pages that `text` starts with, short of its last token."""
        page = None
        for end in range(PAGE, len(text), PAGE):
            if (page := self._shared.get((page, tuple(text[end - PAGE : end])))) is None:
                return
            yield page

    def use(self, page: Page) -> Page:
        self.in_use += not page.users
        page.users += 1
        self._unused.pop(page, None)
        return page

    def share(self, page: Page, before: Page | None, tokens: Sequence[int]) -> Page:
        """It is full. If another has the same content, that takes its place."""
        content = (before, tuple(tokens))
        if (first := self._shared.setdefault(content, page)) is page:
            page.content = content
            return page
        self.release([page])
        return self.use(first)

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            self.in_use -= not page.users
            if not page.users and page.content:
                self._unused[page] = None
            elif not page.users:
                self._free.append(page.number)
