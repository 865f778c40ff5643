import os
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parents[2]


def test_every_source_folder_is_listed_as_a_package():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((package, *path.parent.relative_to(ROOT / folder).parts))
        for package, folder in setup["package-dir"].items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(setup["packages"])


def test_it_works_under_python_dash_c():
    code = "import eingrad as eg; print(eg.grad(lambda x: eg.sum(lambda i: x[i] ** 2))(eg.ones(2)).tolist())"
    assert run_python("-c", code) == "[2.0, 2.0]\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_no_extras_trains(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build"))
        run_python("-m", "build", "--outdir", tmp_path, tmp_path / "source")
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    subprocess.run([programs / "pip", "install", "--quiet", requirement], check=True)
    # With nothing else on the path, there is no C compiler either.
    environment = {
        "PATH": str(programs),
        "EINGRAD_CACHE_DIR": os.environ["EINGRAD_CACHE_DIR"] + source,
    }
    subprocess.run(
        [programs / "eingrad", "train", "--steps", "200"], check=True, cwd=tmp_path, env=environment
    )
    assert '"step": 200' in (tmp_path / "runs/python-1/metrics.jsonl").read_text()
