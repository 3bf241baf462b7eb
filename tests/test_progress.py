import types

from jfsm import _progress


def test_a_slow_build_shows_its_long_stages_but_not_its_brief_ones(capsys, monkeypatch):
    clock = types.SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_progress, "time", clock)
    with _progress.building():
        clock.now += 60
        for stage, seconds in {"brief": 0.001, "long": 0.5}.items():
            for _ in _progress.track(range(3), stage):
                clock.now += seconds
    shown = capsys.readouterr().err
    assert "long" in shown
    assert "brief" not in shown


def test_a_quiet_build_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_PATIENCE", -1)
    with _progress.quietly(), _progress.building():
        assert list(_progress.track(range(3), "hidden")) == [0, 1, 2]
    assert list(_progress.track(range(3), "shown")) == [0, 1, 2]
    shown = capsys.readouterr().err
    assert "shown" in shown
    assert "hidden" not in shown
