import json
import re

import feature_table


def test_the_page_shows_the_recorded_runs():
    page = feature_table.PAGE.read_text()
    assert feature_table.with_table(page) == page


def test_a_feature_has_run_if_a_test_passed_and_none_failed(tmp_path, monkeypatch):
    for name, text in {"RUNS": "{}", "PAGE": "| Feature |\n"}.items():
        monkeypatch.setattr(feature_table, name, tmp_path / name)
        (tmp_path / name).write_text(text)
    cases = [
        ("installed.test_stable_names.a", ""),
        ("installed.test_stable_names.b", "<skipped/>"),
        ("doctor.a", ""),
        ("doctor.b", "<failure/>"),
    ]
    cases += [("adapters.wpi.test_cuda", "<skipped/>")]
    report = tmp_path / "junit.xml"
    report.write_text("<a>" + "".join(f'<testcase classname="tests.{n}">{x}</testcase>' for n, x in cases) + "</a>")
    feature_table.record("0.6.1", [report])
    assert json.loads(feature_table.RUNS.read_text()) == {"0.6.1": ["Stable names"]}
    assert "| Stable names | not run | CPU | not run |" in feature_table.PAGE.read_text()


def test_only_a_case_on_cuda_fills_a_gpu_cell():
    def features(test):
        return [f.name for f in feature_table.FEATURES if f.device == "GPU" and re.match(f.tests, test)]

    assert features("gpu.test_on_a_gpu.test_workers_train_save_and_load[cpu-fsdp2]") == []
    assert features("gpu.test_on_a_gpu.test_workers_train_save_and_load[cuda-fsdp]") == [
        "`Workers` under FSDP, on CUDA"
    ]
    assert features("gpu.test_on_a_gpu.test_the_real_job_learns") == ["`examples/real.py`, on CUDA"]
