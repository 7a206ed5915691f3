"""The commands that we print leave PyTorch whole. Its requirements here are as on PyPI."""

import sys
import tomllib
from pathlib import Path

import av
import pytest
from packaging.requirements import Requirement

import dnnwrap as dw
from dnnwrap.backends import extras
from tests.installs import install

LINUX = '; platform_system == "Linux"'
PINS = {
    "2.7.1": ["nvidia-cudnn-cu12==9.5.1.17", "nvidia-cuda-nvrtc-cu12==12.6.77"],
    "2.8.0+cu126": ["nvidia-cudnn-cu12==9.10.2.21", "nvidia-cuda-nvrtc-cu12==12.6.77"],
    "2.9.1": ["nvidia-cudnn-cu12==9.10.2.21", "nvidia-cuda-nvrtc-cu12==12.8.93"],
    "2.11.0": ["nvidia-cudnn-cu13==9.19.0.56", "cuda-bindings<14,>=13.0.3"],
}
BOTH = "pip uninstall -y nvidia-cudnn-cu12 nvidia-cudnn-cu13"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An environment that holds only what the test puts there."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    return tmp_path


def install_torch(site, version):
    install(site, "torch", version, ["filelock", *(pin + LINUX for pin in PINS[version])])


def install_both(site):
    install(site, "nvidia-cudnn-cu12", "9.10.2.21")
    install(site, "nvidia-cudnn-cu13", "9.19.0.56")


def commands(driver):
    return extras.cure(driver).rpartition(": ")[2]


@pytest.mark.parametrize(("driver", "extra"), [(12040, "cu12"), (13020, "cu13"), (None, "cu13")])
def test_the_driver_chooses_beside_a_pytorch_without_cuda(site, driver, extra):
    install(site, "torch", "2.7.1", ['nvidia-cudnn-cu12==9.5.1.17; platform_machine == "other"'])
    assert commands(driver) == f"pip install 'dnnwrap[{extra}]'"


@pytest.mark.parametrize(("version", "extra"), [("2.9.1", "cu12"), ("2.11.0", "cu13")])
def test_pytorch_chooses_and_is_named_so_that_pip_keeps_its_pins(site, version, extra):
    install_torch(site, version)
    assert commands(13000) == f"pip install 'dnnwrap[{extra}]' torch=={version}"


def test_a_pytorch_that_holds_its_own_cudnn_chooses_by_its_tag(site):
    install(site, "torch", "2.8.0+cu129")
    assert commands(13000) == "pip install 'dnnwrap[cu12]'"


def test_another_frameworks_cudnn_is_kept(site):
    install(site, "nvidia-cudnn-cu12", "9.20.0.48")
    assert commands(13000) == "pip install 'dnnwrap[cu12]'"


def test_an_extra_that_the_driver_cannot_run_is_uninstalled_first(site):
    install(site, "nvidia-cudnn-cu13", "9.19.0.56")
    install(site, "nvidia-cuda-nvrtc", "13.0.88")
    assert commands(12080) == (
        "pip uninstall -y nvidia-cudnn-cu13 nvidia-cuda-nvrtc && pip install 'dnnwrap[cu12]'"
    )


@pytest.mark.parametrize(
    ("version", "driver", "words"),
    [
        ("2.7.1", 13000, "PyTorch 2.8 or newer"),
        ("2.8.0+cu126", 13000, "for CUDA 12.8"),
        ("2.11.0", 12080, "driver to 580"),
    ],
)
def test_no_extra_is_advised_where_each_would_harm_pytorch(site, version, driver, words):
    install_torch(site, version)
    cure = extras.cure(driver)
    assert f"PyTorch {version}" in cure and words in cure and "pip" not in cure


@pytest.mark.parametrize(
    ("version", "wanted"),
    [
        ("2.7.1", "nvidia-cudnn-cu12==9.5.1.17"),
        ("2.9.1", "'dnnwrap[cu12]' nvidia-cudnn-cu12==9.10.2.21"),
        ("2.11.0", "'dnnwrap[cu13]' nvidia-cudnn-cu13==9.19.0.56"),
    ],
)
def test_two_wheels_make_way_for_the_one_that_pytorch_pins(site, version, wanted):
    install_torch(site, version)
    install_both(site)
    with pytest.raises(dw.DeviceError, match=r"cu12 9\.10\.2\.21 and .*cu13 9\.19") as raised:
        extras.check_one_cudnn(13000)
    assert str(raised.value).endswith(f": {BOTH} && pip install {wanted} torch=={version}")


def test_a_wheel_whose_files_left_with_its_rival_is_installed_anew(site):
    install(site, "nvidia-cudnn-cu12", "9.10.2.21", sizes={"libcudnn.so.9": 125136})
    assert commands(13000) == "pip uninstall -y nvidia-cudnn-cu12 && pip install 'dnnwrap[cu12]'"


def test_doctor_fails_two_wheels_in_one_folder_but_not_in_two(tmp_path, monkeypatch):
    def failures():
        return [each for each in dw.doctor() if each.check == "cudnn" and each.status == "failed"]

    for name in ("one", "other"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "one"), str(tmp_path / "other")])
    install(tmp_path / "one", "nvidia-cudnn-cu12", "9.10.2.21")
    install(tmp_path / "other", "nvidia-cudnn-cu13", "9.19.0.56")
    assert not failures()
    monkeypatch.syspath_prepend(tmp_path / "both")
    install_both(tmp_path / "both")
    [failure] = failures()
    assert BOTH in failure.detail and str(tmp_path / "both") in failure.detail


def test_doctor_names_ffmpeg():
    [audio] = [each for each in dw.doctor() if each.check == "audio"]
    assert audio.status == "ok" and f"FFmpeg {av.ffmpeg_version_info}" in audio.detail


def test_the_advice_knows_the_extras_floors():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    floors = {
        needed.name: tuple(map(int, each.version.split(".")))
        for needed in map(Requirement, project["optional-dependencies"]["cu12"])
        for each in needed.specifier
        if each.operator == ">="
    }
    for name, oldest in extras._OLDEST.items():
        assert floors[name][: len(oldest)] == oldest
