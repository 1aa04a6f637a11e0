from pathlib import Path

import pytest

from gfsl.errors import InputError
from orchestrator.output_files import OutputType

OUTPUT = OutputType("a note", (".txt",), lambda path: path.read_bytes().startswith(b"note"))

pytestmark = pytest.mark.usefixtures("workspace")


def test_empty_file_and_earlier_output_are_replaced():
    (path := Path("a.txt")).touch()
    for content in (b"note 1", b"note 2"):
        OUTPUT.write(path, content)
        assert path.read_bytes() == content


def test_file_created_after_the_check_is_not_replaced():
    OUTPUT.check_path(path := Path("a.txt"))
    path.write_text("thesis")
    with pytest.raises(InputError, match=r"a\.txt: it contains something other than a note"):
        OUTPUT.write(path, b"note")
    assert path.read_text() == "thesis"


def test_symbolic_link_is_followed():
    Path("link.txt").symlink_to("target.txt")
    OUTPUT.write(Path("link.txt"), b"note")
    assert Path("link.txt").is_symlink() and Path("target.txt").read_bytes() == b"note"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.py", r"ends in \.txt"),
        ("directory.txt", "expected a file"),
        ("toy.npz/new/a.txt", "Not a directory"),
        (f"{'a' * 300}.txt", "too long"),
    ],
)
def test_unwritable_path_is_rejected(name, message):
    Path("directory.txt").mkdir()
    with pytest.raises(InputError, match=message):
        OUTPUT.check_path(Path(name))
