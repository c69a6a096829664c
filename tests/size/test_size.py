"""`size`, on layers that are written by hand."""

import json

import pytest

from testbed.layouts import entry, layout
from testbed.machine import imgbuild, imgbuild_json

pytestmark = pytest.mark.usefixtures("work")
SITE = "opt/venv/lib/python3.12/site-packages"


def sized(path, size):
    return entry(path, bytes(size))


def debian(version):
    needs = {"solver": "libucx0 (>= 1) | other", "libucx0": "llvm-runtime", "libllvm": ""}
    status = "".join(
        f"Package: {name}\nStatus: install ok installed\nVersion: {version}\nDepends: {text}\n"
        + ("Provides: llvm-runtime\n\n" if name == "libllvm" else "\n")
        for name, text in needs.items()
    )
    automatic = "Package: libucx0\nAuto-Installed: 1\n\nPackage: libllvm\nAuto-Installed: 1\n"
    return [
        *("usr/lib/", "lib -> usr/lib", sized("usr/lib/libLLVM.so", 90_000), "usr/lib/same.so => usr/lib/libLLVM.so"),
        f"var/lib/dpkg/status={status}",
        f"var/lib/apt/extended_states={automatic}",
        "var/lib/dpkg/info/libllvm:amd64.list=/lib/libLLVM.so\n",
    ]


def pip(name, requires, size):
    info = f"{SITE}/{name}-1.dist-info"
    head = entry(f"{info}/METADATA", f"Name: {name}\nVersion: 1\nRequires-Dist: {requires}\n".encode())
    return [head, f"{info}/RECORD={name}.py,,\n", sized(f"{SITE}/{name}.py", size)]


def test_bytes_are_found_by_step_package_and_directory():
    record = {"name": "zlib", "version": "1.3", "build": "h0", "depends": [], "files": ["lib/libz.so"]}
    conda = [f"opt/conda/conda-meta/zlib-1.3-h0.json={json.dumps(record)}", sized("opt/conda/lib/libz.so", 7000)]
    second = [*pip("app", "big>=1", 10), *pip("big", 'app; extra == "x"', 30_000), sized("tmp/download", 50_000)]
    layout("image", [debian("1"), second, ["tmp/.wh.download", *conda]])
    found = imgbuild_json("size", "image")
    assert [(p["name"], p["size"], p["pulled_in_by"]) for p in found["packages"][:3]] == [
        ("libllvm", 90_000, ["solver", "libucx0"]),
        ("big", 30_000, ["app"]),
        ("zlib", 7000, []),
    ]
    assert [step["deleted_later"] for step in found["steps"]] == [0, 50_000, 0]
    assert found["deleted"] == [{"step": "a test", "path": "/tmp/download", "size": 50_000}]
    assert sum(step["size"] for step in found["steps"]) - 50_000 == found["size"]
    assert sum(part["size"] for part in found["directories"]) == found["size"]
    assert "90 kB  libllvm (apt)  solver > libucx0" in imgbuild("size", "image").stdout

    imgbuild("convert", "image", "--sif", "a.sif")
    converted = imgbuild_json("size", "a.sif")
    assert converted["packages"] == found["packages"] and converted["steps"] == []


def test_two_images_differ_in_packages_and_files():
    layout("old", [debian("1"), ["etc/same=a", "etc/text=a", "etc/gone=abc", "etc/mode=a"]])
    layout("new", [debian("2"), ["etc/same=a", "etc/text=b", entry("etc/mode=a", mode=0o600), *pip("app", "x", 10)]])
    found = imgbuild_json("size", "new", "--against", "old")
    versions = {p["name"]: (p["version"], p["other_version"]) for p in found["packages"]}
    assert versions == {"app": ("1", None), **dict.fromkeys(("solver", "libucx0", "libllvm"), ("2", "1"))}
    changes = {file["path"]: file["change"] for file in found["files"] if file["path"].startswith(("/etc", "/usr"))}
    assert changes == {"/etc/text": "changed", "/etc/gone": "removed", "/etc/mode": "mode"}
    assert "No file differs" in imgbuild("size", "new", "--against", "new").stdout
