"""Package dependencies are layered and acyclic, and importing has no side effects."""

import ast
import graphlib
import subprocess
import sys

from tests.conftest import ROOT

# A package may import only the packages on earlier lines.
PACKAGE_ORDER = [
    "_jax_internals",
    "errors compile_cache sample",
    "_utils",
    "schema",
    "formats",
    "fillers autodiff kernels data",
    "registry",
    "layers",
    "graph",
    "passes",
    "backends",
    "runtime",
    "compose drawing summary",
    "net",
    "solvers frontend testing nnx",
    "plots pycaffe dnn onnx",
    "shim",
    "cli",
    "__main__",
]
PACKAGE_LEVELS = {
    package: level for level, line in enumerate(PACKAGE_ORDER) for package in line.split()
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jcaffe").rglob("*.py")
}


def list_imports(module):
    """Return the jcaffe modules that ``module`` imports, including local and typing imports."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(name if name in MODULES else node.module for name in submodules)
        elif isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
    # The top-level package imports its names lazily.
    return (names & MODULES.keys()) - {"jcaffe"}


def test_packages_import_only_lower_packages():
    violations = []
    for module in MODULES.keys() - {"jcaffe"}:
        importer = module.split(".")[1]
        imported_packages = {name.split(".")[1] for name in list_imports(module)} - {importer}
        violations += [
            f"{module} imports {package}"
            for package in imported_packages
            if PACKAGE_LEVELS[package] >= PACKAGE_LEVELS[importer]
        ]
    assert violations == []


def test_modules_have_no_import_cycle():
    graph = {module: list_imports(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def run_script(code):
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_core_import_has_no_side_effects_or_optional_dependencies():
    run_script("""
import sys, jax, optax
before = dict(jax.config.values)
import jcaffe, jcaffe.testing
jcaffe.Net, jcaffe.Solver, jcaffe.registry.list_types()
assert jax.config.values == before
jax.config.update("jax_num_cpu_devices", 3)  # Raises if a backend is initialized.
assert not {"flax", "cv2", "lmdb", "plyvel", "onnx", "matplotlib", "caffe"} & set(sys.modules)
""")


def test_cli_help_does_not_import_jax():
    run_script("""
import contextlib, sys
from jcaffe.cli import COMMANDS, main
for argv in (["--help"], ["--version"], *([name, "--help"] for name in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main(argv)
    assert "jax" not in sys.modules, argv
""")
