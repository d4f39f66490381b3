"""gpufuse as it is installed, packaged or fetched, used from outside the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import harness
from harness import Daemon

pytestmark = pytest.mark.unsanitized
EXAMPLE = harness.ROOT / "examples/gelu.c"
EXPECTED = "0.0000 0.3457 0.8413 1.3998\n"


def shell(script, folder, **environment):
    command = ["bash", "-euc", script]
    return harness.run(command, folder, cwd=folder, environment=environment, timeout=280).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after its installation, and with nothing that leads back to the build."""
    folder = tmp_path_factory.mktemp("installed")
    shell(f"cmake --install {harness.build_directory()} --prefix first; mv first moved", folder)
    assert str(harness.ROOT) not in shell("readelf -d moved/bin/* moved/lib*/*.so", folder)
    return folder / "moved"


def test_the_installed_programs_work_together(prefix, tmp_path):
    assert "device" in shell(f"{prefix}/bin/gpufusectl status --private", tmp_path)
    for path in "man/man1/gpufusectl.1", "bash-completion/completions/gpufusectl":
        assert (prefix / "share" / path).is_file()


def test_the_execution_provider_is_installed(plugin, prefix):
    assert list(prefix.glob(f"lib*/gpufuse/{plugin.name}"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_links(folder):
    dead = []
    for page in folder / "README.md", *folder.glob("docs/*.md"):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {link}")
    return dead


def test_the_manual_has_no_dead_link(prefix):
    assert (prefix / "share/doc/gpufuse/docs/install.md").is_file()
    assert dead_links(harness.ROOT) == dead_links(prefix / "share/doc/gpufuse") == []


def test_the_manuals_link_line_builds_its_program(prefix, tmp_path):
    page = (harness.ROOT / "docs/c-api.md").read_text()
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", page, re.S)[1])
    shell(
        re.search(r"^    (cc .*)", page, re.M)[1],
        tmp_path,
        PKG_CONFIG_PATH=prefix / "lib/pkgconfig",
    )
    assert (tmp_path / "a.out").is_file()


@pytest.mark.parametrize("compiler", ["cc -std=c99 -xc", "c++ -std=c++11 -xc++"])
def test_each_header_stands_alone(prefix, tmp_path, compiler):
    headers = " ".join(map(str, (prefix / "include/gpufuse").iterdir()))
    flags = f"-Wall -Wextra -pedantic -Werror -fsyntax-only -I{prefix}/include"
    assert shell(f"{compiler} {flags} {headers}", tmp_path) == ""


@pytest.mark.parametrize(("linking", "query"), [("", ""), ("-static", "--static")])
def test_the_example_builds_with_pkg_config(prefix, tmp_path, linking, query):
    script = f"cc {linking} {EXAMPLE} $(pkg-config {query} --cflags --libs gpufuse-client); ./a.out"
    with Daemon(executable=prefix / "bin/gpufused") as daemon:
        paths = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig", "LD_LIBRARY_PATH": prefix / "lib"}
        assert shell(script, tmp_path, GPUFUSE_SOCKET=daemon.socket, **paths) == EXPECTED


def build_project(folder, daemon, obtain, options=""):
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(user C)
        {obtain}
        foreach(library client client-static)
          add_executable(with-${{library}} {EXAMPLE})
          target_link_libraries(with-${{library}} gpufuse::${{library}})
        endforeach()
        target_link_libraries(with-client gpufuse::import)""")
    shell(f"cmake -B build -G Ninja {options}; cmake --build build", folder)
    script = "build/with-client; build/with-client-static"
    assert shell(script, folder, GPUFUSE_SOCKET=daemon.socket) == EXPECTED * 2


def test_a_project_finds_the_cmake_package(prefix, daemon, tmp_path):
    build_project(
        tmp_path, daemon, "find_package(gpufuse 0.1 REQUIRED)", f"-Dgpufuse_ROOT={prefix}"
    )


def test_a_project_fetches_us_from_git(daemon, tmp_path):
    """The repository is made here from the working tree, so that it has today's files."""
    repository = tmp_path / "repository"
    shutil.copytree(harness.ROOT, repository, ignore=shutil.ignore_patterns(".*", "build", "tests"))
    commit = "git -c user.name=test -c user.email=test@invalid commit -qm all"
    shell(f"git init -qb main; git add .; {commit}", repository)
    obtain = f"""include(FetchContent)
        FetchContent_Declare(gpufuse GIT_REPOSITORY file://{repository} GIT_TAG main)
        FetchContent_MakeAvailable(gpufuse)"""
    build_project(tmp_path, daemon, obtain)
    assert "OpenCL" not in (tmp_path / "build/CMakeCache.txt").read_text()


def test_the_packages_keep_policy_and_only_the_daemons_needs_opencl(tmp_path):
    shell(f"cpack --config {harness.build_directory()}/CPackConfig.cmake", tmp_path)
    packages = {path.name.partition("_")[0]: path for path in tmp_path.glob("*.deb")}
    assert set(packages) == {"gpufuse", "gpufuse-client", "libgpufuse0", "libgpufuse-dev"}
    for name, path in packages.items():
        depends = shell(f"dpkg-deb -f {path} Depends; dpkg-deb -x {path} root", tmp_path)
        assert ("opencl" in depends) == (name == "gpufuse")
    service = (tmp_path / "root/usr/lib/systemd/system/gpufuse.service").read_text()
    assert "ExecStart=/usr/bin/gpufused " in service
    assert "device" in shell("root/usr/bin/gpufusectl status --private", tmp_path)
    assert dead_links(tmp_path / "root/usr/share/doc/gpufuse") == []
    assert "E: " not in shell("lintian --fail-on none *.deb", tmp_path)


def symbols(*arguments):
    command = ["nm", "--defined-only", "--just-symbols", *arguments]
    return set(subprocess.check_output(command, text=True).split())


@pytest.mark.parametrize("name", ["client", "import"])
def test_no_released_symbol_goes_and_none_comes_unrecorded(prefix, name):
    recorded = Path(__file__).parent / f"compatibility/libgpufuse-{name}.symbols"
    exported = symbols("--dynamic", prefix / f"lib/libgpufuse-{name}.so")
    assert exported == set(recorded.read_text().split())
    assert all(symbol.startswith("gpufuse_") for symbol in exported)


def test_the_client_library_is_self_contained(prefix, tmp_path):
    shared, static = prefix / "lib/libgpufuse-client.so", prefix / "lib/libgpufuse-client.a"
    needed = re.findall(r"NEEDED.*\[(lib\w+)", shell(f"readelf -d {shared}", tmp_path))
    assert sorted(needed) == ["libc", "libmsgpackc"]
    assert symbols("--extern-only", static) == symbols("--dynamic", shared)
