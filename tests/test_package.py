"""The layout of the package, and what an installed copy can do."""

import ast
import configparser
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import networkx
import pytest

import tir
from tir.runtime import nvrtc

ROOT = Path(__file__).parent.parent

# A part may import those of a lower number, and itself.
LAYERS = {
    "forks": -2,
    "collection": -1,
    "recursion": -1,
    "errors": 0,
    "ir": 1,
    "extern": 2,
    "runtime": 2,
    "arith": 3,
    "analysis": 4,
    "tvm_intrinsics": 4,
    "script": 5,
    "schedule": 5,
    "interpreter": 5,
    "kernels": 6,
    "transforms": 7,
    "codegen": 8,
    "tools": 9,
    "fusion": 10,
    "tile": 10,
}


def sources():
    """Each source file, by the path that it is installed under."""
    for folder, _, names in os.walk(ROOT / "tir", followlinks=True):
        yield from (Path(folder, name).relative_to(ROOT) for name in names if name.endswith(".py"))


def imports(path):
    """The dotted names in tir that a file imports, at any depth."""
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("tir."))
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "tir":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def run_time_imports(node):
    """The import statements under `node`, deferred ones too, but not those for type checkers alone."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from run_time_imports(child)


def import_cycles():
    """Each group of files that import one another, directly or not."""
    files = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in sources()}
    graph = networkx.DiGraph()
    for module, path in files.items():
        for node in run_time_imports(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
            package = getattr(node, "module", None)
            for alias in node.names:
                name = f"{package}.{alias.name}" if package else alias.name
                if (used := name if name in files else package) in files:
                    graph.add_edge(module, used)
    return sorted(sorted(group) for group in networkx.strongly_connected_components(graph) if len(group) > 1)


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_imports_point_one_way():
    upwards = []
    for path in sources():
        part = path.parts[1].removesuffix(".py")
        if part in ("__init__", "__main__"):
            continue
        for name in imports(path):
            used = name.split(".")[1]
            is_allowed = used == part or LAYERS[used] < LAYERS[part]
            if part == "runtime" and used == "ir":
                is_allowed = name.startswith(("tir.ir.dtype.", "tir.ir.target."))
            if not is_allowed:
                upwards.append(f"{path} imports {name}")
    assert upwards == []


def test_no_files_import_one_another_in_a_cycle():
    assert import_cycles() == []


def test_no_file_imports_a_private_name_of_another():
    assert [
        f"{path} imports {name}" for path in sources() for name in imports(path) if re.search(r"\._[^_]", name)
    ] == []


def test_setup_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert sorted(config["options"]["packages"].split()) == sorted({".".join(path.parts[:-1]) for path in sources()})


def test_every_exported_name_exists():
    assert all(getattr(tir, name) is not None for name in tir.__all__)
    assert set(tir.__all__) <= set(dir(tir))
    assert not hasattr(tir, "biuld")


def test_large_libraries_load_only_when_they_are_used():
    large = {"llvmlite", "cupy", "networkx", "pygments", "torch", "tqdm"}
    code = f"from tir import *; import sys; print(*{large} & set(sys.modules))"
    assert run_python(code, cwd=ROOT).strip() == ""


@pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
def test_building_for_a_gpu_waits_for_neither_cupy_nor_ml_dtypes():
    text = '@T.prim_func\ndef f(A: T.Buffer(64, "bfloat16")):\n    for i in range(64):\n        A[i] = A[i] * 0.1 + 1'
    code = f"import sys, tir; tir.build(tir.script.from_source({text!r}), 'cuda'); print(*sys.modules)"
    assert not {"cupy", "ml_dtypes"} & set(run_python(code, cwd=ROOT).split())


def test_a_wheel_works_outside_the_checkout_beside_files_of_the_same_names(tmp_path):
    pytest.importorskip("setuptools", "70.1")
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.relative_to(site) for path in site.rglob("*.py")} == set(sources())
    assert (site / "tir/py.typed").exists()

    work.mkdir()
    for name in ("runtime", "transforms", "codegen"):
        (work / f"{name}.py").write_text("raise SystemExit('this file belongs to the user')")
    shutil.copy(ROOT / "examples/scan.py", work)
    code = "import scan, tir; scan.main(); print(tir.transforms.__file__)"
    output = run_python(code, cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert "matches NumPy" in output
    assert str(site) in output

    # The wheel is the same compiler as the checkout, so it links what that has exported and cached.
    places = os.environ | {"TIR_CACHE_DIR": str(tmp_path / "cache")}
    code = "import scan, tir; tir.build(scan.prefix_sum, 'cuda-sim').export('scan.tir')"
    run_python(code, cwd=work, env=places | {"PYTHONPATH": str(source)})
    code = (
        "import pickle, sys, scan, tir; pickle.loads(pickle.dumps(tir.load('scan.tir')));"
        "tir.build(scan.prefix_sum, 'cuda-sim'); print('tir.codegen.generate' in sys.modules)"
    )
    assert run_python(code, cwd=work, env=places | {"PYTHONPATH": str(site)}) == "False\n"

    command = "from importlib.metadata import entry_points as e; e(group='console_scripts')['tir'].load()(%r)"
    run_python(command % ["explain", "scan.py"], cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert "prefix_sum_kernel" in (work / "report.html").read_text(encoding="utf-8")
