import os
import subprocess
import sys
from hashlib import sha256

import pytest

from fineseg.errors import UserError
from fineseg.io.output_writer import OutputWriter, _get_provenance_log_path


@pytest.fixture(autouse=True, params=["xattr", "log"])
def provenance_storage(request, monkeypatch):
    def raise_unsupported(*args):
        raise OSError

    if request.param == "log":
        monkeypatch.setattr(os, "setxattr", raise_unsupported, raising=False)


def test_only_unedited_outputs_are_replaced(tmp_path):
    output, foreign = tmp_path / "output.txt", tmp_path / "foreign.txt"
    OutputWriter().write_text(output, "one")
    OutputWriter().write_text(output, "two")
    foreign.write_text("two")
    with pytest.raises(UserError, match=r"(?s)--overwrite.*foreign\.txt"):
        OutputWriter().write_text(foreign, "three")
    output.write_text("2wo")
    with pytest.raises(UserError, match=r"output\.txt"):
        OutputWriter().write_text(output, "three")
    OutputWriter().remove(output)
    assert (output.read_text(), foreign.read_text()) == ("2wo", "two")
    OutputWriter(overwrite=True).write_text(foreign, "three")
    assert foreign.read_text() == "three"
    OutputWriter().remove(foreign)
    assert not foreign.exists()


def test_inputs_are_protected_even_with_overwrite(tmp_path):
    source, link = tmp_path / "source.txt", tmp_path / "link.txt"
    OutputWriter().write_text(source, "input")
    link.symlink_to(source)
    writer = OutputWriter(overwrite=True, inputs=[source, None])
    for path in (source, link):
        with pytest.raises(UserError, match="is an input"):
            writer.write_text(path, "output")
        writer.remove(path)
    assert link.read_text() == "input"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["data/new/a.csv"], "is in the input directory"),
        (["a.csv", None, "./a.csv"], "is used for two outputs"),
        (["."], "is not a regular file"),
        (["file/a.csv"], "file is a file"),
    ],
)
def test_check_rejects_invalid_output_paths(names, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message):
        OutputWriter(input_directories=["data"]).check(names)


def test_released_provenance_format_is_recognized(tmp_path, monkeypatch, request):
    path = tmp_path / "a.txt"
    path.write_text("one")
    record = '["a.txt", "7692c3ad3540bb803c020b3aee66cd88", "recipe"]'
    if request.node.callspec.id == "log":
        monkeypatch.setenv("FINESEG_CACHE", str(tmp_path / "cache"))
        log_path = tmp_path / "cache/written" / sha256(bytes(tmp_path)).hexdigest()[:32]
        log_path.parent.mkdir(parents=True)
        log_path.write_text("\n" + record)
    else:
        try:
            os.setxattr(path, "user.fineseg", record.encode())
        except AttributeError, OSError:
            pytest.skip("The file system has no extended attributes.")
    assert OutputWriter().is_up_to_date(path, "recipe")


def test_cache_keys_survive_truncated_provenance_log(tmp_path):
    def write_output(name, cache_key):
        with OutputWriter().open_output(tmp_path / "a" / name, cache_key) as temporary_path:
            temporary_path.write_text(cache_key)

    write_output("x", "first")
    write_output("x", "second")
    directory = tmp_path / "a"
    _get_provenance_log_path(directory).parent.mkdir(parents=True, exist_ok=True)
    with _get_provenance_log_path(directory).open("a") as log_file:
        log_file.write('\n["y", "0')
    write_output("y", "third")
    assert not OutputWriter().is_up_to_date(directory / "x", "first")
    assert OutputWriter().is_up_to_date(directory / "x", "second")
    assert OutputWriter().is_up_to_date(directory / "y", "third")
    assert not OutputWriter(overwrite=True).is_up_to_date(directory / "y", "third")


def test_only_stale_temporary_files_are_removed(tmp_path):
    script = (
        "import os; from fineseg.io.files import atomic_path\n"
        "with atomic_path('a.png') as path: path.touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert len(os.listdir(tmp_path)) == 1  # noqa: PTH208
    with OutputWriter().open_output(tmp_path / "b.png") as temporary_path:
        temporary_path.touch()
        OutputWriter().write_text(tmp_path / "c.png", "")
    assert {path.name for path in tmp_path.iterdir()} == {"b.png", "c.png"}
