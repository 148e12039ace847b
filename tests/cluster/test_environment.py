from verl_compat.cluster.environment import join_modules, split_modules


def test_lists_of_modules_are_joined_in_order_with_each_module_once():
    assert join_modules("b, a", None, "", "a,,c") == "b,a,c"
    assert split_modules(None) == []
