"""A package from a Space on Python 3.12, whose glibc and libstdc++ are newer, loads on one on Python 3.10."""

import ctypes
import subprocess
import zipfile

import pytest

import aotpress
import toys
from aotpress.building.state import state_of
from aotpress.compiler.inductor import compatibility
from aotpress.format import symbols
from aotpress.store import open_store

# What the headers of glibc 2.41 and GCC 14 make of such code.
NEWER_CODE = r"""
extern "C" long __isoc23_strtol(const char*, char**, int);
extern "C" double fmod(double, double);
extern "C" void __cxa_call_terminate(void*);
extern "C" void _ZSt21ios_base_library_initv();
extern "C" long rest(const char* text) {
    _ZSt21ios_base_library_initv();
    if (!text) __cxa_call_terminate(nullptr);
    return fmod(__isoc23_strtol(text, nullptr, 10), 7);
}
"""


def test_calls_that_newer_headers_rename_need_no_newer_library(tmp_path):
    (tmp_path / "code.cpp").write_text(NEWER_CODE)
    (tmp_path / compatibility.FILE).write_text(compatibility.SOURCE)
    command = f"g++ -shared -fPIC code.cpp -o code.so {compatibility.LINK_ARGUMENTS}"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    assert ctypes.CDLL(str(tmp_path / "code.so")).rest(b"45") == 3
    needs = symbols.needed_by((tmp_path / "code.so").read_bytes())
    assert needs
    assert symbols.beyond(needs, symbols.OLDEST_SPACE) == []


def test_a_package_records_what_it_needs_and_that_fits_every_space(toy_package):
    folder, built = toy_package
    (graph,) = built.graphs
    assert b"compatibility.cpp" in (folder / graph.file).read_bytes()  # the linker has taken it in
    assert {need.partition("_")[0] for need in graph.needs} == {"GLIBC", "GLIBCXX", "CXXABI"}
    assert symbols.beyond(graph.needs, symbols.OLDEST_SPACE) == []


@pytest.mark.parametrize("older", ["GLIBC_2.2.5", "GLIBCXX_3.4.9"])
def test_on_an_older_system_it_is_stale_and_the_loader_says_why(toy_copy, toy_package, monkeypatch, older):
    built, cause = toy_package[1], f"it needs {older.partition('_')[0]}_"
    monkeypatch.setattr(symbols, "_present", lambda: (older,))
    report = aotpress.load(toys.stack(), toy_copy)
    assert report.patched == []
    assert cause in report.reasons[0]
    assert "python_version" in report.reasons[0]
    found = state_of(built, open_store(toy_copy).listing(), built.environment)
    assert found.status == "stale"
    assert cause in found.reason


def test_a_binary_leaves_the_checks_of_its_inputs_to_the_guard(toy_package):
    folder, package = toy_package
    with zipfile.ZipFile(folder / next(iter(package.binaries))) as archive:
        (source,) = (archive.read(name) for name in archive.namelist() if name.endswith("wrapper.cpp"))
    assert b"::run_impl(" in source
    assert b"check_input_0" not in source
