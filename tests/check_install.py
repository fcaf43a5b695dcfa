"""The wheel, built from the sdist and installed elsewhere. `make test-install` runs this."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("wheel") / "checkout"
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=leftovers)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=copy)
    (built,) = copy.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """That of a new environment, which has the wheel and borrows the rest from this one."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-deps", "--no-compile", wheel, cwd=home)
    (packages,) = home.glob("lib/*/site-packages")
    borrowed = Path(sysconfig.get_path("purelib"))
    (packages / "borrowed.pth").write_text(str(borrowed))
    (packages / "nvidia").symlink_to(borrowed / "nvidia")  # NVRTC is not looked for along the path
    return python


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    sources = [path for path in ROOT.glob("fuser/**/*.*") if path.suffix != ".pyc"]
    assert names - metadata == {str(path.relative_to(ROOT)) for path in sources}
    assert "fuser/py.typed" in names
    assert any(name.endswith("/licenses/LICENSE") for name in metadata)


def test_the_demo_runs(python, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    where = "import importlib.util; print(importlib.util.find_spec('fuser').origin)"
    assert run(python, "-c", where, cwd=tmp_path).startswith(str(python.parents[1]))
    assert "Greatest error against torch" in run(python, "-m", "fuser", "demo", cwd=tmp_path)


def test_a_users_mypy_sees_the_types(python, tmp_path):
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,numpy.*]\nfollow_imports = skip\n")
    (tmp_path / "use.py").write_text("import fuser\nfuser.compile(fuser.Fusion(), arch=90)\n")
    printed = run(python, "-m", "mypy", "use.py", cwd=tmp_path, status=1)
    assert 'Argument "arch" to "compile" has incompatible type "int"' in printed
    assert "Found 1 error" in printed
