"""A YAML parser that keeps scalars as strings, rejects duplicate keys, and limits the expanded document size."""

from itertools import chain
from typing import Any, ClassVar, NamedTuple

import yaml

from autorisk.errors import InputError

MAX_NESTING_DEPTH = 20
_MAX_NODE_COUNT = 50_000
_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_STRING_TAG = "tag:yaml.org,2002:str"


class _SubtreeSize(NamedTuple):
    """The size of a node's subtree, with its aliases expanded."""

    node_count: int
    height: int


class _StringScalarLoader(yaml.SafeLoader):
    """Leaves scalar conversion to pydantic, since YAML would resolve `no` to false and `007` to 7."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag in (_NULL_TAG, _MERGE_TAG)]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._size_by_node_id: dict[int, _SubtreeSize] = {}  # Only completed nodes have an entry.

    def compose_node(self, parent: Any, index: Any) -> Any:
        start_mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_NESTING_DEPTH:
            raise _create_size_error(start_mark)
        node = super().compose_node(parent, index)
        if not is_alias:
            self._size_by_node_id[id(node)] = self._measure_subtree(node)
        size = self._size_by_node_id.get(id(node))
        # An alias of an incomplete node is inside its own anchor, so its expansion is infinite.
        if size is None or self._depth + size.height > MAX_NESTING_DEPTH or size.node_count > _MAX_NODE_COUNT:
            raise _create_size_error(start_mark)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(None, None, f"key {key.value!r} is given twice", key.start_mark)
                seen_keys.add(key.value)
                key.tag = _STRING_TAG
        return node

    def _measure_subtree(self, node: Any) -> _SubtreeSize:
        if isinstance(node, yaml.ScalarNode):
            return _SubtreeSize(node_count=1, height=0)
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        child_sizes = [self._size_by_node_id[id(child)] for child in children]
        return _SubtreeSize(
            node_count=1 + sum(size.node_count for size in child_sizes),
            height=max((1 + size.height for size in child_sizes), default=0),
        )


def parse_yaml(text: str) -> Any:
    """Parse a YAML document into dicts, lists, strings and None.

    Raises:
        InputError: If `text` is malformed, has a duplicate key, or exceeds the depth or size limit.
    """
    try:
        return yaml.load(text, _StringScalarLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"line {line_number}: {error.problem}; correct the YAML") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{str(error).splitlines()[0]}; correct the YAML") from None


def _create_size_error(mark: Any) -> yaml.MarkedYAMLError:
    message = f"has over {MAX_NESTING_DEPTH} levels or {_MAX_NODE_COUNT:,} values, with its aliases expanded"
    return yaml.MarkedYAMLError(None, None, message, mark)
