"""Reuse of a loaded scorer between calls on one `Run`, which would otherwise verify and parse it every time."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from autorisk.scoring.repository import ScorerRepository
from autorisk.scoring.results import ResultBuilder, ScoreOptions
from autorisk.scoring.scorer import Scorer

type _FileStates = list[tuple[str, int, int, int]]


@dataclass
class LoadedScorer:
    """The current scorer of `repository`, with what scoring derives from it."""

    repository: ScorerRepository
    scorer: Scorer
    _builder: ResultBuilder | None = None

    @cached_property
    def training_keys(self) -> pa.Table | None:
        """The result of `ScorerRepository.read_training_keys`."""
        return self.repository.read_training_keys()

    def get_result_builder(self, options: ScoreOptions) -> ResultBuilder:
        """Return the previous call's builder, with its reason generator, if `options` are equal; else a new one."""
        if self._builder is None or self._builder.options != options:
            self._builder = ResultBuilder(self.repository.artifacts, self.scorer, options)
        return self._builder


def load_cached_scorer(repository: ScorerRepository) -> LoadedScorer | None:
    """Call `repository.load`, unless its files are as they were at the previous call with the same artifacts."""
    cache = repository.artifacts.scorer_cache
    key = (repository.target, repository.method)
    file_states = _read_file_states(repository)
    if key not in cache or cache[key][0] != file_states:
        scorer = repository.load()
        if scorer is None:
            return None
        cache[key] = (file_states, LoadedScorer(repository, scorer))
    return cache[key][1]


def _read_file_states(repository: ScorerRepository) -> _FileStates:
    """Return the path, inode, size and change time of each file that `repository.load` reads."""
    directories = [*repository.list_directories(), repository.artifacts.get_finetuned_directory(repository.target)]
    statuses = {str(path): path.stat() for directory in directories for path in directory.glob("*")}
    return [(path, status.st_ino, status.st_size, status.st_ctime_ns) for path, status in statuses.items()]
