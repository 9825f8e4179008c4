import pytest

from conf_train import Config, load_config
from grpokit import AutoKeys, InputError, RoundKeys, SelectionKeys, TextKeys, VisionKeys
from grpokit.config.reading import recipe_classes
from train_grpo import ModelTrainer


@pytest.mark.parametrize("keys", [RoundKeys, SelectionKeys, VisionKeys, TextKeys, AutoKeys])
def test_a_recipe_takes_each_key_that_the_library_reads_from_its_group(keys):
    for key in keys.model_fields:
        group = next(cls for cls in keys.__mro__ if key in vars(cls).get("__annotations__", ()))
        owners = [cls for cls in recipe_classes(Config).values() if key in cls.model_fields]
        assert owners, key
        assert all(issubclass(cls, group) for cls in owners), key


def test_a_key_of_another_recipe_reads_as_off_and_cannot_be_set():
    config = load_config(model_name="m", train_data_path="d", recipe="pretrain")
    assert (config.tools, config.vision, config.warm_start, config.turn_limit) == ([], False, False, 1)
    assert not hasattr(config, "no_such_key")
    with pytest.raises(InputError, match="tools is a key of"):
        load_config(model_name="m", train_data_path="d", recipe="pretrain", tools=["calculator"])


def test_a_config_cannot_be_assigned_to_and_a_run_leaves_it_as_it_was(keys):
    config = load_config(**{key: value for key, value in keys().items() if key != "max_completion_length"})
    before, recipe = config.model_dump(), ModelTrainer(config)
    recipe.check(recipe.load_data(config.train_data_path))
    assert config.model_dump() == before != recipe.config.model_dump()
    for each in (config, recipe.config):
        with pytest.raises(InputError, match="max_steps: a config cannot be changed"):
            each.max_steps = 3
