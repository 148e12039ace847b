from verl_compat.doctor import needs


def notes(monkeypatch, folder, **sources):
    """The packages get other names, so that the installed ones do not count."""
    monkeypatch.setattr(needs, "PICTURE_MODULES", {"own_vision": "torchvision", "own_utils": "qwen-vl-utils"})
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    return list(needs.picture_notes(needs.try_imports(list(needs.PICTURE_MODULES))))


def test_missing_picture_packages_are_named(monkeypatch, tmp_path):
    missing, advice = notes(monkeypatch, tmp_path)
    assert "Pictures need torchvision and qwen-vl-utils" in missing and "built for this torch" in advice


def test_a_torchvision_of_another_torch_gets_the_blame_alone(monkeypatch, tmp_path):
    broken = "raise RuntimeError('operator torchvision::nms does not exist')"
    cause, advice = notes(monkeypatch, tmp_path, own_vision=broken, own_utils="import own_vision")
    assert "torchvision, which does not import: RuntimeError: operator" in cause and "qwen" not in cause + advice


def test_working_picture_packages_need_no_note(monkeypatch, tmp_path):
    assert notes(monkeypatch, tmp_path, own_vision="", own_utils="") == []
