"""A directory's files as bytes in memory, so that they can be pickled."""

from pathlib import Path

type DirectoryContents = dict[str, bytes]  # by relative path


def read_directory_contents(directory: Path) -> DirectoryContents:
    """Return the content of every file under `directory`."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_directory_contents(contents: DirectoryContents, directory: Path) -> None:
    """Create the files of `contents` under `directory`."""
    for relative_path, content in contents.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
