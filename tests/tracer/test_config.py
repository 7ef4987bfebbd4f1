import pytest

from tracer.config.parsing import duration
from tracer.errors import UsageError

CLEAN = 'budget = "45m"\nexempt = ["*.cache"]\n\n[tool.mesh-a]\nok_exit = [3]\n'


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2700", 2700),
        (2700, 2700),
        ("45m", 2700),
        ("1.5h", 5400),
        ("1h30m", 5400),
        (" 1H 30m ", 5400),
        ("0", 0),
    ],
)
def test_duration(text, seconds):
    assert duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "1h30", "nan", "inf", "1,5h", True, "9" * 400])
def test_not_a_duration(text):
    with pytest.raises(ValueError):
        duration(text)


def test_flag_beats_environment_beats_file(options_with, tmp_path):
    content = 'state = "filed"\njobs = 2'
    assert options_with(content, state="/flag").state == b"/flag"
    assert options_with(content, {"MESHTRACE_STATE": "/exported"}).state == b"/exported"
    assert options_with(content, {"MESHTRACE_STATE": ""}).state == bytes(tmp_path / "filed")
    assert (options_with(content).jobs, options_with(content, jobs=3).jobs) == (2, 3)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\n\n" + CLEAN.replace("\n", "  \n\t "),
        CLEAN.rstrip(),
        CLEAN.replace('["*.cache"]', '"*.cache"').replace("ok_exit = [3]", "ok-exit = 3"),
    ],
)
def test_file_as_people_save_it(options_with, saved):
    assert options_with(saved).filed == options_with(CLEAN).filed


@pytest.mark.parametrize(
    ("saved", "clue"),
    [
        (CLEAN + "\0\0\0", "NUL bytes (line 6)"),
        (CLEAN[:-3], "not valid TOML"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("budget = 45m", "quotes"),
        ("bugdet = 1", "did you mean budget?"),
        ("[tool.mesh-a]\nexclusve = true", "did you mean exclusive?"),
        ("[tool.mesh-a.sh]\ntimeout = 1", '[tool."mesh-a.sh"]'),
        ('[tool.mesh-a]\naccept = [{path = "x"}]', "reason"),
        ('jobs = "two"', "jobs in "),
        ('unset_env = ["A=b"]', "name of a variable"),
        ("durable = [1]", "expected some text"),
        ("timeout = 0", "above 0"),
        ('watch = "a\\u0000"', "NUL"),
        ("max-timeout = 1\nmax_timeout = 2", "set twice"),
    ],
)
def test_bad_file_names_its_cause(options_with, saved, clue):
    with pytest.raises(UsageError) as raised:
        options_with(saved)
    assert clue in str(raised.value)
    assert "config.toml" in str(raised.value)
