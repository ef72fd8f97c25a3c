import pytest

from clinfer.errors import InputError
from clinfer.files.labels import load_labels

UNICODE = [("utf-8", ""), *((f"utf-{form}", "\ufeff") for form in ("8", "16-le", "16-be", "32-le", "32-be"))]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "mark"), [*UNICODE, ("cp1252", "")])
def test_short_files_keep_their_names(tmp_path, encoding, mark, newline):
    """A guess from the frequencies of letters gets most of these wrong."""
    path = tmp_path / "labels.txt"
    for names in (["é"], ["°C", "dog"], ["1", "€5"], ["½", "“œuf”"], ["Größe", "två"]):
        path.write_bytes((mark + newline.join(names)).encode(encoding))
        labels, notes = load_labels(path)
        assert labels.lines == names
        assert notes == ([f"{path}: not UTF-8, so read as Windows-1252"] if encoding == "cp1252" else [])


def test_a_byte_that_windows_lacks_spoils_no_other_name(tmp_path):
    (path := tmp_path / "labels.txt").write_bytes(b"caf\xe9\n\x81")
    labels, notes = load_labels(path)
    assert labels.lines[0] == "café" and "not UTF-8" in notes[0]


def test_utf16_without_a_mark_is_refused(tmp_path):
    (path := tmp_path / "labels.txt").write_bytes("cat\ndog".encode("utf-16-le"))
    with pytest.raises(InputError, match="byte-order mark"):
        load_labels(path)
