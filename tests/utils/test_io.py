import pytest

from evalcallbacks.utils.io import replace_atomically


def test_a_directory_is_renamed_into_place_without_stale_files(tmp_path):
    (tmp_path / ".run.partial" / "stale").mkdir(parents=True)
    with replace_atomically(tmp_path / "run", is_locked=True) as temporary_path:
        (temporary_path / "new").mkdir(parents=True)
        assert not (tmp_path / "run").exists()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "run", tmp_path / "run" / "new"]


def test_a_failed_copy_leaves_no_directory(tmp_path):
    def copy_and_raise():
        with replace_atomically(tmp_path / "run") as temporary_path:
            (temporary_path / "new").mkdir(parents=True)
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        copy_and_raise()
    assert not list(tmp_path.iterdir())
