import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import REPO, contents, read_json, read_rows, write_rows

from chexds.cli import COMMANDS

pytestmark = pytest.mark.slow


def install(package, site):
    offline = ["--no-deps", "--no-build-isolation"]
    subprocess.check_call([sys.executable, "-m", "pip", "--quiet", "install", *offline, f"--target={site}", package])
    return site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The package, installed from a wheel of the working tree."""
    return install(REPO, tmp_path_factory.mktemp("site"))


@pytest.mark.parametrize(
    "overrides", [["members.regnet=null", "train.epochs=2"], pytest.param([], marks=pytest.mark.full_size)]
)
def test_an_installed_copy_runs_the_demo_and_the_api_example_outside_the_checkout(site, tmp_path, overrides):
    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True, env=environment)

    assert (site / "chexds/launch/multi-gpu.yaml").exists()
    printed = python("-c", "import chexds.cli; print(chexds.cli.__file__); chexds.cli.main()", "demo", *overrides)
    assert printed.startswith(str(site)) and "weighted mean" in printed and "chexds ui runs/demo" in printed
    examples = shutil.copytree(REPO / "examples", tmp_path / "examples")
    assert "(4, 128) (4, 1, 64, 64)" in python(examples / "quickstart.py")
    metrics = read_json(tmp_path / "runs/demo/metrics.json")
    assert all(scores["test"]["mean_auroc"] > 0.8 for scores in metrics["members"].values())
    assert min(metrics["ensembles"]["weighted"]["test"]["auroc"].values()) > 0.8


def test_an_install_from_git_has_the_same_files(site, tmp_path):
    def files(site):
        return {path: content for path, content in contents(site / "chexds").items() if path.suffix != ".pyc"}

    # A repository of the working tree, which need not have been committed.
    git = [
        "git",
        f"--git-dir={tmp_path}/repository",
        f"--work-tree={REPO}",
        "-c",
        "user.name=a",
        "-c",
        "user.email=a@a",
    ]
    for arguments in [["init", "--quiet"], ["add", "--all", REPO], ["commit", "--quiet", "--message=all"]]:
        subprocess.check_call([*git, *arguments])
    assert files(install(f"git+file://{tmp_path}/repository", tmp_path / "site")) == files(site)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "chexds", command, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert f"usage: chexds {command}" in done.stdout and not imported & {"numpy", "torch", "mlflow"}


def test_status_imports_nothing_heavy(finished):
    command = [sys.executable, "-X", "importtime", "-m", "chexds", "status", finished]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "finished" in done.stdout and not imported & {"numpy", "pandas", "pydantic"}


def test_a_command_that_loads_torch_ends_without_a_word_from_its_libraries(finished, phantoms, tmp_path):
    command = [sys.executable, "-m", "chexds", "predict", finished, phantoms[0], "--out", tmp_path / "scores.csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(line.startswith("Predicting") for line in done.stderr.splitlines() if line), done.stderr


@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.full_size)])
def test_the_notebook_compares_two_runs_in_under_30_lines(real_data, hub, tmp_path, count):
    (data := tmp_path / "data").mkdir()
    rows = read_rows(real_data / "nih-10k/labels.csv")[:count]
    write_rows(data / "labels.csv", rows)
    for name in ["images", "split.csv"]:
        (data / name).symlink_to((real_data / "nih-10k" / name).resolve())
    notebook = nbformat.read(REPO / "examples/own-loss.ipynb", 4)
    assert sum(len(cell.source.splitlines()) for cell in notebook.cells if cell.cell_type == "code") < 30
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = hub | {"NIH_10K": str(data), "PATH": path}
    NotebookClient(notebook).execute(cwd=tmp_path, env=variables)
    assert "weighted mean" in "".join(output.get("text", "") for output in notebook.cells[-3].outputs)
    assert "<table" in notebook.cells[-1].outputs[0].data["text/html"]
    scores = [read_json(tmp_path / f"runs/{run}/metrics.json")["members"]["resnet"]["val"] for run in ["plain", "mine"]]
    assert scores[0] != scores[1]
    assert count < 10_000 or min(score["mean_auroc"] for score in scores) > 0.56
