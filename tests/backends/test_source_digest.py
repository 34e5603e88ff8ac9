"""Each cache on disk is keyed on the code that shapes it."""

import ast

import pytest

from abreast.backends.cpu.compiler import cache as kernels
from abreast.backends.cpu.weights import file as weights
from abreast.backends.cuda.tuning import cache as timings
from abreast.backends.source_digest import source_files
from abreast.system.children import PACKAGE


@pytest.mark.parametrize("patterns", [kernels._SOURCES, weights._LAYOUT, timings._SOURCES])
def test_no_pattern_names_a_file_that_has_moved(patterns):
    assert [pattern for pattern in patterns if not source_files([pattern])] == []


def test_compiled_kernels_are_keyed_on_every_module_that_they_import():
    imported = set()
    for path in source_files(["backends/cpu/kernels/*.py"]):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("abreast."):
                place = PACKAGE.joinpath(*node.module.split(".")[1:])
                modules = [place / it.name for it in node.names] if place.is_dir() else [place]
                imported.update(it.with_suffix(".py") for it in modules)
    assert imported and imported - set(source_files(kernels._SOURCES)) == set()
