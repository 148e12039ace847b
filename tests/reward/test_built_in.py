"""verl's math_dapo gives one score on every release."""

import pytest

from verl_compat.reward import built_in


@pytest.mark.parametrize(
    ("release", "like", "wanted"),
    [
        ("0.6.1", "stable", True),
        ("0.6.1", "installed", None),
        ("0.6.1", "0.9.0", None),
        ("0.9.1", "stable", None),
        ("0.9.1", "0.6.1", False),
    ],
)
def test_the_scorer_is_changed_only_where_the_chosen_release_differs(catalogued_job, release, like, wanted):
    assert built_in._wanted(catalogued_job(release, {"verl_compat.like": like})) is wanted


@pytest.mark.verl
@pytest.mark.parametrize("reads_boxes", [True, False])
def test_a_right_answer_in_a_box(reads_boxes):
    from verl.utils.reward_score import default_compute_score

    responses = [r"\boxed{7}", r"\boxed{8}", "Answer: 7", "\\boxed{7}\nAnswer: 8", "7"]
    with built_in._verify.apply(reads_boxes):
        scores = [default_compute_score("math_dapo", response, "7")["score"] for response in responses]
    assert scores == [1 if reads_boxes else -1, -1, 1, -1, -1]
