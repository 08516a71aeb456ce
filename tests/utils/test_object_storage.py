import pytest

from autorisk import InputError
from autorisk.utils.object_storage import fetch_cached, list_objects, open_input, open_output


def write_directory(url, content_by_name, overwrite=False):
    with open_output(url, overwrite) as directory:
        for name, content in content_by_name.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(content)


def test_file_downloaded_again_only_after_it_changes(s3_bucket):
    url = f"{s3_bucket}/out put/scores.csv.gz"
    for content in ("first", "other"):  # The same size, within the resolution of the modification time.
        with open_output(url) as path:
            path.write_text(content)
        assert (fetch_cached(url).name, fetch_cached(url).read_text()) == ("scores.csv.gz", content)
    assert fetch_cached(url).stat().st_ino == fetch_cached(url).stat().st_ino


def test_directory_replaced_only_with_overwrite(s3_bucket):
    url = f"{s3_bucket}/model"
    write_directory(f"{url}2", {"sibling": "x"})
    write_directory(url, {"a": "1", "scorers/stale": "2"})
    with pytest.raises(InputError, match="already holds 2 objects"):
        write_directory(url, {"a": "3"})
    write_directory(url, {"a": "33", "scorers/new": "4"}, overwrite=True)
    assert list_objects(url) == {"a": 2, "scorers/new": 1}
    assert list_objects(f"{url}2") == {"sibling": 1}
    with open_input(url) as directory:
        assert (directory / "scorers/new").read_text() == "4"
    assert not directory.exists()


def test_failed_block_uploads_nothing(s3_bucket):
    with pytest.raises(ZeroDivisionError), open_output(f"{s3_bucket}/scores.csv") as path:
        path.write_text(str(1 / path.write_text("")))
    assert list_objects(s3_bucket) == {}


def test_errors_name_cause_without_credentials(s3_bucket, monkeypatch):
    with pytest.raises(InputError, match="no such object"):
        fetch_cached(f"{s3_bucket}/absent")
    for url, message in [
        (s3_bucket, "is an entire bucket"),
        (f"{s3_bucket}-absent/key", "does not exist"),
        (s3_bucket.replace("//", "//key:hunter2@") + "/key", "in environment variables$"),
        ("oss://bucket/key", "^oss:// is not supported"),
    ]:
        with pytest.raises(InputError, match=message) as error_info:
            write_directory(url, {"a": "1"})
        assert "hunter2" not in str(error_info.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(InputError, match="check the URL, the credentials") as error_info:
        fetch_cached(f"{s3_bucket}/absent")
    assert "hunter2" not in str(error_info.value)
