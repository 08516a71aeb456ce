from autorisk.migrations.keys import drop_keys, rename_key_segments, rename_keys


def test_rename_keys_preserves_order_and_nested_keys():
    renamed = rename_keys({"a": {"a": 1}, "b": 2}, {"a": "z", "absent": "y"})
    assert list(renamed.items()) == [("z", {"a": 1}), ("b", 2)]


def test_rename_key_segments_matches_complete_segments():
    assert rename_key_segments({"out.0.output.out": 1}, {"out": "head"}) == {"head.0.output.head": 1}


def test_drop_keys_ignores_absent_key():
    assert drop_keys({"a": 1, "b": 2}, "a", "absent") == {"b": 2}
