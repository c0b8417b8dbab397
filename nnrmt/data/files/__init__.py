"""Samples and labels from the user's own files and data frames. docs/files.md is the manual."""

from nnrmt.data.files.frames import read_frame
from nnrmt.data.files.reader import read_file
from nnrmt.data.files.values import FileData

__all__ = ["FileData", "read_file", "read_frame"]
