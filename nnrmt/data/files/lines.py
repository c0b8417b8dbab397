"""The lines of a text file, decompressed and decoded, without those that hold nothing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pandas.io.common import get_handle

from nnrmt.errors import InputError, cause_of

Lines = dict[int, str]  # by line number, from 1

COMMENT = re.compile(r"\s*#+(\s|$)")  # With the space, so that a leading #N/A stays a cell.
_FILLER = re.compile(rf'[\s,;|"]*$|{COMMENT.pattern}')


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str = "utf-8"
    skip_rows: int = 0

    def filled(self, fillers: Lines) -> Iterator[tuple[int, str]]:
        """Each line with its number. Comments and lines with no cell go into `fillers` instead."""
        try:
            with get_handle(self.path, "r", encoding=self.encoding, compression="infer") as file:
                for number, line in islice(enumerate(file.handle, 1), self.skip_rows, None):
                    if "\0" in line:
                        raise UnicodeError
                    line = line.rstrip("\r\n").removeprefix("\ufeff")
                    if _FILLER.match(line):
                        fillers[number] = line
                    else:
                        yield number, line
        except (UnicodeError, LookupError):
            raise InputError(
                f"{self.path} is not {self.encoding.upper()} text. Set data.encoding to the one "
                "it has, such as cp1252 (Excel's CSV) or utf-16 (Excel's Unicode text)."
            ) from None
        except Exception as error:  # Each kind of compression has errors of its own.
            raise InputError(
                f"{self.path} cannot be unpacked ({cause_of(error)}). Save it again."
            ) from error
