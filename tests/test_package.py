"""The package as it is imported, built and installed."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, TINY


def _python(code, **options):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, **{"cwd": ROOT, **options}
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_help_imports_nothing_heavy():
    code = "import sys, vit_jax.cli.program as m; m.make_parser(); print(*sys.modules)"
    assert not {"jax", "numpy", "orbax", "tensorflow_datasets"} & set(_python(code).split())


def test_importing_changes_no_jax_setting_and_needs_no_other_framework():
    code = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import vit_jax
[getattr(vit_jax, name) for name in vit_jax.__all__]
assert {name: jax.config.values[name] for name in before[0]} == before[0]
assert dict(os.environ) == before[1]
jax.config.update("jax_num_cpu_devices", 3)  # fails once a backend has started
print(*sys.modules)
"""
    assert not {"tensorflow", "torch"} & set(_python(code).split())


def test_loading_and_predicting_change_nothing_in_the_process(finished_run):
    code = f"""
import logging, os, signal, sys, warnings, flax.linen, jax, numpy, orbax.checkpoint, PIL.Image
import optax, scipy.special
from vit_jax.system import allocator
allocator.keep_freed_memory = None  # fails if it is called

def state():
    filters = [list(logging.getLogger(name).filters) for name in ("absl", "asyncio")]
    hooks = sys.unraisablehook, signal.getsignal(signal.SIGINT), list(logging.root.handlers)
    return dict(jax.config.values), dict(os.environ), list(warnings.filters), filters, hooks

before = state()
import vit_jax
vit_jax.load({str(finished_run)!r}).predict(numpy.zeros((28, 28), numpy.uint8))
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
"""
    _python(code, env={k: v for k, v in os.environ.items() if not k.startswith("JAX_NUM")})


@pytest.mark.parametrize("module", ["vit_jax.cli.program", "jaxlib", "optax"])
def test_ctrl_c_during_an_import_stops_cleanly(module, tmp_path):
    """The signal comes from a finaliser, where Python would swallow a KeyboardInterrupt."""
    code = f"""
import os, signal, sys, vit_jax.main

class Signal:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and not Signal())
sys.argv[1:] = ["--config={TINY}", "--workdir={tmp_path}"]
vit_jax.main.run()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (130, "Stopped.")
    assert "Traceback" not in done.stderr


def test_commands_turn_on_the_cache_and_one_device_per_core(tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_NUM", "JAX_COMPILATION"))}
    code = """
import jax
from vit_jax.system import parallel, runtime
runtime.cores = lambda: 6
runtime.configure()
print(parallel.make_mesh().size, jax.config.jax_compilation_cache_dir)
"""
    devices, cache = _python(code, env={**env, "HOME": str(tmp_path), "XDG_CACHE_HOME": ""}).split()
    assert devices == "4"
    assert cache.startswith(str(tmp_path))


def test_the_wheel_is_pure_and_finds_its_configs_and_sample_from_any_folder(tmp_path):
    name = _python(f"import hatchling.build as b; print(b.build_wheel({str(tmp_path)!r}))").strip()
    assert name.endswith("py3-none-any.whl")
    with zipfile.ZipFile(tmp_path / name) as wheel:
        wheel.extractall(tmp_path / "site")
        assert "vit_jax/data/fashion_mnist_sample/LICENSE" in wheel.namelist()
    code = """
import vit_jax
from vit_jax.data.catalog import open_dataset
config = vit_jax.load_config("configs/vit_quickstart.py")
print(vit_jax.__file__, len(open_dataset(config.dataset).split("test")))
"""
    out = _python(code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert out.split() == [str(tmp_path / "site" / "vit_jax" / "__init__.py"), "1000"]
