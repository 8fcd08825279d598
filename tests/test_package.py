"""The package as it is imported, built and installed."""

import os
import subprocess
import sys
import zipfile

from tests.helpers import ROOT


def _python(code, **options):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, **{"cwd": ROOT, **options}
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_help_imports_nothing_heavy():
    code = "import sys, vit_jax.main as m; m.make_parser(); print(*sys.modules)"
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


def test_commands_turn_on_the_cache_and_one_device_a_core(tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_NUM", "JAX_COMPILATION"))}
    code = """
import jax
from vit_jax.system import parallel, runtime
runtime.cores = lambda: 6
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
