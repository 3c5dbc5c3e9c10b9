import textwrap

import pytest

from asyncjobx.config.settings import Config


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Every place where configuration is looked for, empty, below `tmp_path`."""
    (tmp_path / "project/sub").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("ASYNCJOBX_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TORCHXCONFIG")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """For a test that writes `site.toml`."""
    monkeypatch.setenv("ASYNCJOBX_SITE_CONFIG", str(tmp_path / "site.toml"))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        return str(path)

    return write


@pytest.fixture
def load(tmp_path):
    return lambda source=None, **kw: Config.load(source, home=tmp_path / "home", **kw)


@pytest.fixture(
    params=[
        pytest.param(lambda text: text.encode("utf-8-sig"), id="bom"),
        pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-16"), id="utf16-crlf"),
        pytest.param(lambda text: text.replace("\n", "\r").rstrip().encode(), id="cr"),
        pytest.param(lambda text: text.replace("\n", " \t\n\n# note\n").encode(), id="untidy"),
    ]
)
def saved(request):
    """Turns clean text into the bytes that some editor would save."""
    return request.param
