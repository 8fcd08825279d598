"""Four CPU devices, private caches, checked array shapes, and a tiny finished run to share."""

import gc
import os
import shutil
import sys
import tempfile

# Tiny models spend their time compiling. CI also runs the kernels' tests as users compile them.
_QUICK_TO_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
_HOME = tempfile.mkdtemp(prefix="vit_jax-tests-")
os.environ.setdefault("VIT_JAX_TEST_CACHE", f"{_HOME}/compiled")  # parallel workers inherit it
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="4",
    JAX_COMPILATION_CACHE_DIR=os.environ["VIT_JAX_TEST_CACHE"],
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    XLA_FLAGS=os.environ.get("VIT_JAX_TEST_XLA_FLAGS", _QUICK_TO_COMPILE),
    OPENBLAS_NUM_THREADS="1",
    VIT_JAX_DATA_DIR=f"{_HOME}/data",
    XDG_CACHE_HOME=f"{_HOME}/cache",
    HF_HUB_OFFLINE="1",
)
for name in ("TFDS_DATA_DIR", "VIT_JAX_LAUNCHER"):
    os.environ.pop(name, None)
os.environ["no_proxy"] = "127.0.0.1"
gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and little garbage

import hypothesis  # noqa: E402
import jaxtyping  # noqa: E402
import pytest  # noqa: E402

jaxtyping.install_import_hook(
    ["vit_jax.models.transformer", "vit_jax.data.augment"], "beartype.beartype"
)
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("quick")

import vit_jax  # noqa: E402
from tests.helpers import ROOT, tiny_config, write_photo, write_script  # noqa: E402
from vit_jax.main import main  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = (ROOT / "tests" / "slow.txt").read_text().splitlines()
    for item in items:
        if item.nodeid.removeprefix("tests/") in slow:
            item.add_marker(pytest.mark.slow)


def pytest_sessionfinish():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Do not change it; `run_copy` is for that."""
    workdir = tmp_path_factory.mktemp("finished")
    vit_jax.train(tiny_config(), workdir)
    return workdir


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Photos in three classes that any model can tell apart. Do not change them."""
    root = tmp_path_factory.mktemp("colours")
    classes = {"ant": (200, 60, 60), "bee": (60, 200, 60), "cow": (60, 60, 200)}
    for number, (name, colour) in enumerate(classes.items()):
        for n in range(12):
            write_photo(root / name / f"{n}.png", 99 * number + n, colour)
    return root


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Gives its exit status, stdout and stderr."""

    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("VIT_JAX_DATA_DIR", str(tmp_path / "data"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def launch_env(tmp_path):
    """For the launch scripts: `tmp_path/bin` comes first on the PATH, and installing is a no-op."""
    for name, body in {"bin/uv": "", "venv/bin/python": f'exec "{sys.executable}" "$@"'}.items():
        write_script(tmp_path / name, body)
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "VIT_JAX_VENV": str(tmp_path / "venv"), "VIT_JAX_EXTRAS": ""}
