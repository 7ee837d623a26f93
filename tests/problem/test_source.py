"""Finding and reading problem files."""

import pytest

from kerneltui.problem.source import load_problem, shipped_problems
from kerneltui.records.errors import InputError
from tests.judge.kit import SOFTMAX_PROBLEM


def test_the_shipped_problems():
    assert shipped_problems() == [
        "add_rmsnorm", "attention", "conv2d", "conv_relu_pool", "decode_attention", "layernorm",
        "linear_cross_entropy", "matmul_fp16", "matmul_fp32", "mlp_norm", "softmax",
    ]  # fmt: skip
    assert load_problem("softmax", ["rows=2**3"], ["rows=1,cols=7"]).problem.also == ({"rows": "1", "cols": "7"},)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"class Model: pass", r"lacks get_inputs\(\) and get_init_inputs\(\)"),
        (b"\ndef f(:", "line 2"),
        (b"#" * 1_000_001, "over 1 MB"),
        (b"\x80\x02\x00\x00", "not a text file"),
        (b"rows = " + b"1 + " * 3000 + b"1", "nests over 200 levels"),
    ],
    ids=["incomplete", "syntax", "huge", "binary", "deep"],
)
def test_a_bad_problem_file_is_named(tmp_path, data, message):
    (tmp_path / "op.py").write_bytes(data)
    with pytest.raises(InputError, match=message):
        load_problem(str(tmp_path / "op.py"))


def test_unknown_names_and_plain_http_are_refused():
    with pytest.raises(InputError, match="Did you mean softmax"):
        load_problem("sofmax")
    with pytest.raises(InputError, match="must start with https"):
        load_problem("http://127.0.0.1:9/op.py")


def test_a_url_runs_only_once_confirmed(monkeypatch):
    monkeypatch.setattr("kerneltui.problem.source._fetch", lambda url: SOFTMAX_PROBLEM.source)
    with pytest.raises(InputError, match="not confirmed"):
        load_problem("https://127.0.0.1:9/op.py", confirm=lambda url, source: False)
    loaded = load_problem("https://127.0.0.1:9/op.py", confirm=lambda url, source: "softmax" in source)
    assert (loaded.problem.name, loaded.problem.source) == ("op", SOFTMAX_PROBLEM.source)


def test_the_files_that_a_problem_imports_come_along_up_to_a_limit(tmp_path, monkeypatch):
    (tmp_path / "net").mkdir()
    for name, text in {"net/__init__.py": "from . import a", "net/a.py": "from .b import *", "net/b.py": ""}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "op.py").write_text(f"import net, {'x' * 300}\n{'é' * 150!r}\n{SOFTMAX_PROBLEM.source}")
    assert set(load_problem(str(tmp_path / "op.py")).problem.files) == {"net/__init__.py", "net/a.py", "net/b.py"}
    monkeypatch.setattr("kerneltui.problem.source.MAX_FILES", 2)
    with pytest.raises(InputError, match="imports over 2 files"):
        load_problem(str(tmp_path / "op.py"))
