"""cmake --install and CPack's packages, each used from an empty folder."""

import json
import os
import shutil
import subprocess

import pytest

SHORT = ["steps=2", "warm_steps=1", "warm_batch_size=4", "rank=2", "groups=1", "group_size=2"]


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def build(qhost):
    if not (qhost.parent / "CPackConfig.cmake").exists():
        pytest.skip("the binary under test isn't in a build folder")
    return qhost.parent


def pack(build, generator, folder, pattern):
    # CPack has Make bring `all` up to date first, unless it thinks that the generator has no such step.
    call(
        "cpack",
        "--config",
        build / "CPackConfig.cmake",
        "-G",
        generator,
        "-D",
        "CPACK_CMAKE_GENERATOR=Ninja",
        cwd=folder,
    )
    (package,) = folder.glob(pattern)
    return package


def check(prefix, tmp_path, recipe):
    """Moves the installed tree, and runs the main job with it."""
    moved, empty = tmp_path / "moved here", tmp_path / "empty"
    prefix.rename(moved)
    empty.mkdir()
    for path in (
        "share/qhost/lua/types/model.lua",
        "share/qhost/lua/qhost/init.lua",
        "share/doc/qhost/docs/cli.md",
    ):
        assert (moved / path).is_file()
    (tmp_path / "link").symlink_to(moved / "bin/qhost")
    call(tmp_path / "link", recipe, *SHORT, cwd=empty, env={**os.environ, "HOME": str(tmp_path)})
    run = empty / "runs/grpo_dapo"
    assert json.loads((run / "summary.json").read_text())["steps"] == 2
    assert (run / "recipe.lua").read_text() == (moved / "share/qhost/recipes/grpo_dapo.lua").read_text()
    return moved / "bin/qhost"


def test_cmake_install_and_a_local_file_comes_first(build, tmp_path):
    call("cmake", "--install", build, "--prefix", tmp_path / "prefix")
    installed = check(tmp_path / "prefix", tmp_path, "grpo_dapo")
    (tmp_path / "sft.lua").write_text("print 'mine'")
    assert call(installed, "sft.lua", cwd=tmp_path) == "mine\n"
    missing = subprocess.run([installed, "elsewhere/sft.lua"], cwd=tmp_path, capture_output=True, text=True)
    assert missing.returncode == 1 and "elsewhere/sft.lua" in missing.stderr


def test_tarball(build, tmp_path):
    package = pack(build, "TGZ", tmp_path, "qhost-*.tar.gz")
    call("tar", "-xf", package, cwd=tmp_path)
    check(tmp_path / package.name.removesuffix(".tar.gz"), tmp_path, "grpo_dapo.lua")


@pytest.mark.skipif(
    not (shutil.which("dpkg-shlibdeps") and shutil.which("file")), reason="needs dpkg-dev and file"
)
def test_deb(build, tmp_path):
    package = pack(build, "DEB", tmp_path, "qhost_*.deb")
    call("dpkg", "-x", package, tmp_path / "root")
    installed = check(tmp_path / "root/usr", tmp_path, "recipes/grpo_dapo.lua")
    assert call(installed, "--version") == "qhost " + call("dpkg", "-f", package, "Version")
    depends = call("dpkg", "-f", package, "Depends")
    assert all(library in depends for library in ("libluajit", "libcurl", "libedit", "libc6"))
    assert "-dev" not in depends and "python" not in depends
