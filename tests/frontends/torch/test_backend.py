"""`torch.compile` with the backend `tracetune`."""

import pytest
import torch
from torch import nn
from torch_programs import randn

import tracetune as tt
from tracetune import torch_backend


@pytest.fixture(autouse=True)
def built(monkeypatch, tmp_path):
    """Every model that the backend builds."""
    models = []

    def recording(*args, **options):
        models.append(tt.build(*args, **options))
        return models[-1]

    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch_backend, "build", recording)
    return models


def assert_agrees(compiled, model, *args):
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), model(*args), rtol=1e-4, atol=1e-4)


def test_one_build_serves_every_length(built):
    model = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True).eval()
    compiled = torch.compile(model, backend="tracetune", dynamic=True)
    for length in (5, 9, 30):
        assert_agrees(compiled, model, randn(3, length, 16), randn(3, 4, 16))
    assert len(built) == 1
    assert sum(len(param.shape) > 0 for param in built[0].inputs) == 2


def test_graph_breaks_numbers_and_changes_in_place():
    def program(x, counter, n, factor):
        counter += 1
        y = (x * n * factor).relu()
        return (y + 1 if y.sum() > 0 else y - 1), x.t(), x.shape[0] * n

    compiled, counter = torch.compile(program, backend="tracetune"), torch.zeros(())
    for n in (2, 3, 0):
        x = randn(n + 2, 3)
        torch.testing.assert_close(compiled(x, counter, n, n / 4), program(x, torch.zeros(()), n, n / 4))
    assert counter == 3


def test_changed_weights_are_seen_and_not_rebuilt_for_ever(built):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval(), randn(1, 3, 6, 6)
    compiled = torch.compile(model, backend="tracetune")
    for _ in range(5):
        assert_agrees(compiled, model, x)
        model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    assert len(built) == 3


def test_tuned_records_are_used_later(built, tmp_path):
    model, x = nn.Linear(64, 64), randn(32, 64)
    for options in ({"trials": 4}, {}):
        torch.compiler.reset()
        options |= {"db": tmp_path / "runs.db", "threads": 1}
        assert_agrees(torch.compile(model, backend="tracetune", options=options), model, x)
    assert [tt.report_of(model).from_database for model in built] == [1, 1]


def test_gradients_are_refused_and_not_lost():
    model, x = nn.Linear(4, 4), randn(2, 4)
    y = torch.compile(model, backend="tracetune")(x)
    torch.testing.assert_close(y, model(x))
    with pytest.raises(tt.UsageError, match="inference"):
        y.sum().backward()


def test_mistakes_are_named():
    with pytest.raises(Exception, match="no option speed"):
        torch.compile(torch.sin, backend="tracetune", options={"speed": 11})(randn(2))
    with pytest.raises(Exception, match=r"unsupported operator: lgamma"):
        torch.compile(torch.lgamma, backend="tracetune")(randn(2))
