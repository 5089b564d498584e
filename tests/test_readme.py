import re
from pathlib import Path

from architectures import Apply
from torch import nn
from toys import noise, small_cnn

README = Path(__file__).parents[1] / "README.md"


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [example] = re.findall("```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    net = nn.Sequential(Apply("undo the normalisation", lambda x: x / 4 + 0.47), small_cnn())
    exec(example, {"net": net, "images": noise(4), "labels": None})
    assert "PixelChange(row=" in capsys.readouterr().out
    assert (tmp_path / "runs" / "mine" / "run.sqlite").is_file()
