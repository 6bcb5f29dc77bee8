import gpu_check
import pytest
import seeded

from wdsproc.codecs.layers.quantizer import ResidualQuantizer


@pytest.fixture(autouse=True)
def weights_made_once(monkeypatch, tiny_weights):
    folders = {codec: tiny_weights(codec) for codec in seeded.SMALL}
    monkeypatch.setattr(seeded, "make", lambda codec, folder, **config: folders[codec])


def test_it_passes_on_the_device_at_hand(capsys):
    assert gpu_check.main(["--small"]) == 0
    table = capsys.readouterr().out
    assert table.count("wdsproc fp32, out of memory") == table.count("upstream padded") == 4


def test_it_fails_on_wrong_codes(capsys, monkeypatch):
    quantize = ResidualQuantizer.__call__
    monkeypatch.setattr(ResidualQuantizer, "__call__", lambda self, x: quantize(self, 1.05 * x))
    assert gpu_check.main(["--small", "--codecs", "mimi"]) == 1
    assert "FAILED" in capsys.readouterr().out
