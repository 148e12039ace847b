import pytest

from verl_compat.config import split_gpus


@pytest.mark.parametrize(
    ("layout", "expected"), [((1, 8, 0), (1, 8)), ((1, 8, 6), (1, 2)), ((2, 8, 8), (1, 8)), ((4, 2, 0), (4, 2))]
)
def test_the_trainer_gets_the_rest(layout, expected):
    split = split_gpus(*layout)
    assert (split.nnodes, split.n_gpus_per_node) == expected


@pytest.mark.parametrize("layout", [(1, 8, 8), (1, 8, 10), (2, 8, 4), (2, 8, 16), (0, 8, 0), (1, 8, -1), (1, None, 0)])
def test_an_impossible_layout_is_refused_with_its_numbers(layout):
    with pytest.raises(ValueError) as caught:
        split_gpus(*layout)
    assert all(str(number) in str(caught.value) for number in layout)
