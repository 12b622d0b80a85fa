"""Bad rows: each stops the import, or is skipped and listed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from evalkit.core.errors import InputError, describe
from evalkit.importers.options import MAX_NESTING

TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep, which is the limit."


class Place(NamedTuple):
    """Where a record is, in words that lead a person to it."""

    file: str
    within: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, self))

    def at(self, part: str) -> "Place":
        """A part of this record."""
        return Place(self.file, ", ".join(filter(None, (self.within, part))))


def row_place(file: str, row: int, line: int) -> Place:
    """A row counted from 1 without the header, and its line in an editor if that differs."""
    return Place(file, f"row {row}" if row == line else f"row {row} (line {line})")


@dataclass
class Problems:
    """The bad rows of one import, and what else its summary should say."""

    skip: bool | None  # None where skipping is not on offer.
    skipped: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def report(self, place: Place, problem: str) -> None:
        """Stop at a bad row, or list it if bad rows are being skipped."""
        if self.skip:
            self.skipped.append((*place, problem))
            return
        offer = " Nothing was imported; skip_bad_rows=True imports the other rows."
        raise InputError(f"{place}: {problem}{'' if self.skip is None else offer}")

    def note(self, sentence: str) -> None:
        """Add a sentence to the summary."""
        if sentence not in self.notes:
            self.notes.append(sentence)

    @contextmanager
    def reading(self, place: Place) -> Iterator[None]:
        """Treat a record that lacks its format's shape as a bad row."""
        try:
            yield
        except InputError:
            raise
        except RecursionError:
            self.report(place, TOO_DEEP)
        except KeyError as error:
            self.report(place, f"the field {error} is missing.")
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            self.report(place, f"it is not shaped as this format is ({describe(error):.200}).")
