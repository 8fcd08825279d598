"""Runs each notebook in a real kernel, offline, with tiny settings after its `parameters` cell."""

import importlib.metadata
import importlib.util
import subprocess

import nbclient
import nbformat
import pytest

from tests.helpers import ROOT, TINY, write_photo

NAMES = ("vit_step_by_step", "transformer_step_by_step", "vit_vs_resnet", "finetune_your_photos")


def _cell(notebook, tag):
    return next(cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))


def _read(name):
    return nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)


def _outputs(name, folder, **settings):
    notebook = _read(name)
    _cell(notebook, "parameters").source += "".join(f"\n{k} = {v!r}" for k, v in settings.items())
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize(("name", "checks", "pictures"), [("vit", 8, 11), ("transformer", 4, 4)])
def test_step_by_step(name, checks, pictures, tmp_path):
    outputs = _outputs(f"{name}_step_by_step", tmp_path, WIDTH=16, HEADS=2, DEPTH=1, STEPS=2)
    assert "".join(output.get("text", "") for output in outputs).count("It agrees") == checks
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures


def test_vit_against_resnet(tmp_path):
    configs = {kind: f"{TINY}:{kind}" for kind in ("vit", "resnet")}
    outputs = _outputs("vit_vs_resnet", tmp_path, CONFIGS=configs)
    assert "vit against resnet" in outputs[-1].data["text/html"]


def test_fine_tuning(finished_run, tmp_path):
    for n in range(40):
        name, shade = [("dark", 50), ("light", 200)][n % 2]
        write_photo(tmp_path / "photos" / name / f"{n}.jpg", n, (shade,) * 3)
    outputs = _outputs(
        "finetune_your_photos", tmp_path, PHOTOS="photos", PRETRAINED=str(finished_run)
    )
    assert "Accuracy 100.0%" in "".join(output.get("text", "") for output in outputs)
    assert (tmp_path / "runs" / "mine.onnx").exists()


@pytest.mark.parametrize("jax_is_new_enough", [True, False])
def test_the_install_cell_keeps_the_runtimes_jax_where_it_can(jax_is_new_enough, monkeypatch):
    (source,) = {_cell(_read(name), "install").source for name in NAMES}
    pin, calls = f"jax=={importlib.metadata.version('jax')}", []

    def pip(command):
        calls.append(command)
        return subprocess.CompletedProcess(command, int(pin in command and not jax_is_new_enough))

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", pip)
    exec(source.replace('PROJECT = ""', 'PROJECT = "./here"'), {})
    assert [pin in call for call in calls] == ([True] if jax_is_new_enough else [True, False])
    assert all("./here" in call for call in calls)
