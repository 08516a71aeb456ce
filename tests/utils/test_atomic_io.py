import os

from autorisk.utils.atomic_io import atomic_write


def test_atomic_write_syncs_content_before_rename_and_parent_after(tmp_path, monkeypatch):
    output = tmp_path / "model"
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append((os.fstat(descriptor).st_ino, output.exists())))
    with atomic_write(output) as directory:
        (directory / "scorers").mkdir(parents=True)
        (directory / "scorers/weights").write_text("1")
    content = {(path.stat().st_ino, False) for path in [output, *output.rglob("*")]}
    assert set(syncs) == content | {(tmp_path.stat().st_ino, True)}
