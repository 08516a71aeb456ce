import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import autorisk
from tests.fixtures.builders import TINY_OVERRIDES, stack_vectors
from tests.fixtures.processes import run_cli

pytestmark = pytest.mark.integration


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_training_matches_eager_training(config_path, tmp_path):
    overrides = [*TINY_OVERRIDES, "train.precision=fp32"]
    eager = autorisk.train(config_path, tmp_path / "eager", [*overrides, "train.compile=false"])
    compiled = autorisk.train(config_path, tmp_path / "compiled", [*overrides, "train.compile=true"])
    assert compiled.summary["compiled"]
    np.testing.assert_allclose(stack_vectors(eager.embed()), stack_vectors(compiled.embed()), atol=1e-3)


def test_mixed_precision_training_reuses_warmup_graph(config_path, tmp_path, monkeypatch):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    overrides = [*TINY_OVERRIDES, "model.blocks=2", "train.precision=bf16", "train.compile=true"]
    autorisk.train(config_path, tmp_path / "run", overrides)
    assert len(graphs) == 1


def test_compile_falls_back_to_eager_without_compiler(config_path, tmp_path):
    environment = {
        **os.environ,
        "CXX": str(tmp_path / "missing"),
        "PATH": "",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    overrides = [*TINY_OVERRIDES, "train.compile=true"]
    result = run_cli("train", config_path, "--out", tmp_path / "run", *overrides, env=environment)
    assert result.returncode == 0, result.stderr
    assert "without compilation" in result.stderr
    assert autorisk.load(tmp_path / "run").summary["compiled"] is False
